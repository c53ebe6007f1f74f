"""What each provider in a host's tree should become."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from node_agent.model.pci import PciAddress
from node_agent.model.provider import Inventory, Provider
from node_agent.model.snapshot import Offer, SeenGpu, Snapshot
from node_agent.policy import providers
from node_agent.policy.providers import Device
from node_agent.policy.traits import UNHEALTHY


class Reserve(enum.Enum):
    """What becomes of the agent's own reservation on a provider."""

    ALL = enum.auto()
    AS_IT_IS = enum.auto()
    NOTHING = enum.auto()


@dataclass(frozen=True, slots=True)
class Target:
    """The state that one provider should have."""

    provider: Provider
    traits: frozenset[str]
    gpu: PciAddress | None = None
    offer: Offer | None = None
    """The inventory to set. Only the agent's own providers have one."""
    retire: bool = False
    """Whether to remove the provider, which is the agent's own and has nothing left to offer."""
    reserve: Reserve = Reserve.AS_IT_IS


def targets(
    snapshot: Snapshot,
    root: Provider,
    children: Mapping[str, Provider],
    builds: bool,
    fenced: Collection[PciAddress] = (),
    vacated: Collection[PciAddress] = (),
) -> list[Target]:
    """Return a target for each provider, with missing children only if the agent `builds` them.

    The root comes last, so that its traits promise no GPU before that GPU's provider is there.
    """
    offers = {_name(root, offer): offer for offer in snapshot.offering.offers if builds}
    present = {child.name: child for child in children.values()}
    for name in offers.keys() - present.keys():
        present[name] = Provider(providers.own_uuid(name, root.uuid), name, root.uuid)
    result = []
    for name, child in sorted(present.items()):
        device = providers.device_of(root.name, name)
        if device is None:
            result.append(Target(child, frozenset()))
            continue
        card = snapshot.card_of(device.function)
        is_fenced = bool(card and card.address in fenced)
        if builds and providers.is_own(child):
            result.append(_own(snapshot, child, device, card, offers.get(name), is_fenced))
        else:
            is_vacated = card is None and device.function in vacated
            result.append(_foreign(snapshot, child, device, card, is_fenced, is_vacated))
    return [*result, Target(root, snapshot.root_traits)]


def _own(
    snapshot: Snapshot,
    child: Provider,
    device: Device,
    card: SeenGpu | None,
    offer: Offer | None,
    is_fenced: bool,
) -> Target:
    offering, address = snapshot.offering, card.address if card else device.function
    certain = offering.known or device.function not in snapshot.host.hardware.addresses
    retire = offer is None and certain and address not in offering.unsure
    # A provider that is left unchanged also keeps the traits that its device_spec gave it.
    extra = offer.traits if offer else frozenset() if retire else child.traits
    reserve = Reserve.ALL if is_fenced else Reserve.NOTHING if offer else Reserve.AS_IT_IS
    return Target(child, _traits(card) | extra, address, offer, retire, reserve)


def _foreign(
    snapshot: Snapshot,
    child: Provider,
    device: Device,
    card: SeenGpu | None,
    is_fenced: bool,
    is_vacated: bool,
) -> Target:
    """Return the target for a provider that the agent did not create.

    Nova erases foreign traits on a PCI provider, so that is fenced by a reservation. It resets
    `reserved` on an mdev parent while that exists, so that is fenced by a trait. A parent that is
    gone gets both, since it may return.
    """
    vanished = bool(card and card.address not in {gpu.address for gpu in snapshot.host.gpus})
    absent = vanished or device.function not in snapshot.host.hardware.addresses
    traits = _traits(card) if device.is_mdev_parent else frozenset()
    if is_fenced and device.is_mdev_parent:
        traits |= {UNHEALTHY}
    if is_vacated or (is_fenced and (absent or not device.is_mdev_parent)):
        reserve = Reserve.ALL
    else:
        reserve = Reserve.AS_IT_IS if is_fenced else Reserve.NOTHING
    return Target(child, traits, card.address if card else None, reserve=reserve)


def _name(root: Provider, offer: Offer) -> str:
    return providers.child_name(root.name, providers.Device(offer.function, bool(offer.mdev_type)))


def _traits(card: SeenGpu | None) -> frozenset[str]:
    return card.traits if card else frozenset()


def inventory_of(total: int, reserved: int) -> Inventory:
    """Return an inventory that keeps others' reservation, even if that exceeds `total`."""
    return Inventory(max(total, reserved), max(total, reserved), reserved)


def has_room(inventories: Mapping[str, Inventory]) -> bool:
    return any(each.reserved < each.total for each in inventories.values())


def fully_reserved(inventories: Mapping[str, Inventory]) -> dict[str, Inventory]:
    """Return the inventories with everything reserved."""
    return {name: replace(each, reserved=each.total) for name, each in inventories.items()}


def released(
    inventories: Mapping[str, Inventory], before: Mapping[str, int]
) -> dict[str, Inventory]:
    """Undo `fully_reserved`, except where someone has changed the reservation since."""
    return {
        name: replace(each, reserved=min(before[name], each.total))
        if name in before and each.reserved == each.total
        else each
        for name, each in inventories.items()
    }
