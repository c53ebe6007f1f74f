"""What each provider in a host's tree should become."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from node_agent.model.intent import Intent, Offer, SeenGpu
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Inventory, Provider
from node_agent.policy import providers


@dataclass(frozen=True, slots=True)
class Target:
    provider: Provider
    traits: frozenset[str]
    gpu: PciAddress | None = None
    offer: Offer | None = None
    """Set only on the agent's own providers."""
    retire: bool = False
    """The agent's own provider, for something that is no longer on offer."""


def targets(
    intent: Intent, root: Provider, children: Mapping[str, Provider], builds: bool
) -> list[Target]:
    """Children that do not exist yet appear only if the agent `builds` the tree.

    The root comes last, so that its traits promise no GPU before that GPU's provider is there.
    """
    cards = {function: gpu for gpu in intent.gpus for function in gpu.vfs}
    cards |= {gpu.address: gpu for gpu in intent.gpus}
    offering = intent.offering
    offers = {_name(root, offer): offer for offer in offering.offers if builds}
    present = {child.name: child for child in children.values()}
    for name in offers.keys() - present.keys():
        present[name] = Provider(providers.own_uuid(name, root.uuid), name, root.uuid)
    result = []
    for name, child in sorted(present.items()):
        device = providers.device_of(root.name, name)
        card = cards.get(device.function) if device else None
        if device and builds and providers.is_own(child):
            address = card.address if card else device.function
            offer = offers.get(name)
            judged = offering.known or device.function not in intent.host.hardware.addresses
            retire = offer is None and judged and address not in offering.unsure
            # One that is kept as it is also keeps the traits that its device_spec gave it.
            extra = offer.traits if offer else frozenset() if retire else child.traits
            result.append(Target(child, _traits(card) | extra, address, offer, retire))
        elif device and device.is_mdev_parent:
            result.append(Target(child, _traits(card), card.address if card else None))
        elif device:  # Nova erases any trait that it did not put on a PCI provider itself.
            result.append(Target(child, frozenset(), card.address if card else None))
        else:
            result.append(Target(child, frozenset()))
    return [*result, Target(root, intent.root_traits)]


def _name(root: Provider, offer: Offer) -> str:
    return providers.child_name(root.name, providers.Device(offer.function, bool(offer.mdev_type)))


def _traits(card: SeenGpu | None) -> frozenset[str]:
    return card.traits if card else frozenset()


def stocked(total: int, reserved: int) -> Inventory:
    """What others have reserved stays reserved, even if the card now has less than that."""
    return Inventory(max(total, reserved), max(total, reserved), reserved)


def closed(stock: Mapping[str, Inventory]) -> dict[str, Inventory]:
    return {name: replace(each, reserved=each.total) for name, each in stock.items()}


def reopened(stock: Mapping[str, Inventory], before: Mapping[str, int]) -> dict[str, Inventory]:
    """Undo `closed`, except where someone has changed the reservation since."""
    return {
        name: replace(each, reserved=min(before[name], each.total))
        if name in before and each.reserved == each.total
        else each
        for name, each in stock.items()
    }
