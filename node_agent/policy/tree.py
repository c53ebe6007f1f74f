"""What each provider in a host's tree should become."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.model.snapshot import Offer, SeenGpu, Snapshot
from node_agent.model.usage import HolderKind
from node_agent.model.use import Stage, Use
from node_agent.policy import providers, reuse
from node_agent.policy.nova import forecast
from node_agent.policy.nova.forecast import Forecast
from node_agent.policy.nova.matching import ONE_TIME_USE
from node_agent.policy.providers import Device
from node_agent.policy.traits import DISABLED, UNHEALTHY


class Reserve(enum.Enum):
    """How the agent keeps a provider out of scheduling, if it does."""

    ALL = enum.auto()
    BY_ALLOCATION = enum.auto()
    AS_IT_IS = enum.auto()
    NOTHING = enum.auto()
    RELEASE = enum.auto()
    """Its card has been cleaned, so the reservation for one-time use ends, whoever made it."""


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
    forecast: Forecast | None = None
    """What Nova will do to it. Only an mdev provider that is or was fenced has one."""
    whole: bool = False
    """Whether to reserve the part that is allocated too, on any release."""

    @property
    def is_closed(self) -> bool:
        return self.reserve in (Reserve.ALL, Reserve.BY_ALLOCATION)

    @property
    def may_allocate(self) -> bool:
        """Whether an allocation of the agent's own would not be in Nova's way."""
        return self.forecast in (Forecast.KEPT, Forecast.RESIZED)


def targets(
    snapshot: Snapshot,
    root: Provider,
    children: Mapping[str, Provider],
    builds: bool,
    fenced: Collection[PciAddress] = (),
    vacated: Collection[PciAddress] = (),
    allocated: Collection[str] = (),
    being_reshaped: Collection[PciAddress] = (),
) -> list[Target]:
    """Return a target for each provider, with missing children only if the agent `builds` them.

    The root comes last, so that its traits promise no GPU before that GPU's provider is there.
    `allocated` are the providers on which the agent has its own allocation. Any step on a card
    that is `being_reshaped` can make Nova delete its provider, sooner than a pass could follow.
    """
    offers = {_name(root, offer): offer for offer in snapshot.offering.offers if builds}
    present = {child.name: child for child in children.values()}
    for name in offers.keys() - present.keys():
        present[name] = Provider(providers.own_uuid(name, root.uuid), name, root.uuid)
    devices = {name: providers.device_of(root.name, name) for name in present}
    parents = {each.function for each in devices.values() if each and each.is_mdev_parent}
    result = []
    for name, child in sorted(present.items()):
        device = devices[name]
        if device is None:
            result.append(Target(child, frozenset()))
            continue
        card = snapshot.card_of(device.function)
        is_fenced = bool(card and card.address in fenced)
        if builds and providers.is_own(child):
            result.append(_own(snapshot, child, device, card, offers.get(name), is_fenced))
        else:
            is_vacated = card is None and device.function in vacated
            fate = None
            if device.is_mdev_parent and (is_fenced or UNHEALTHY in child.traits):
                fate = forecast.of_provider(snapshot, child, device.function, parents)
            if fate is Forecast.IGNORED and child.uuid in allocated:
                # Unlike a reservation, the allocation still holds when the parent is back.
                fate = Forecast.KEPT
            if fate in (Forecast.KEPT, Forecast.RESIZED) and (
                (card and card.address in being_reshaped) or _may_be_deleted(snapshot, root)
            ):
                fate = Forecast.DELETED
            result.append(_foreign(child, device, card, is_fenced, is_vacated, fate))
    return [*result, Target(root, snapshot.root_traits)]


def cleaned_between_tenants(snapshot: Snapshot, uses: Mapping[PciAddress, Use]) -> set[PciAddress]:
    """Cleaning goes on for a dirty card, and ends with its release, even if it is switched off."""
    return {
        card
        for card, use in uses.items()
        if snapshot.usage.is_cleaned(card) or use.is_dirty or use.idle_as
    }


def for_one_time_use(target: Target, use: Use, can_reserve_in_use: bool, has_trait: bool) -> Target:
    """Return the target of the PCI provider of a card that is cleaned between tenants.

    A dirty card is reserved, so that there is no gap when its allocation ends. Where that would
    keep a guest from migrating, it waits until the guest has gone. `has_trait` says whether the
    agent's own providers can be marked as Nova marks its own.
    """
    if target.offer and has_trait:
        target = replace(target, traits=target.traits | {ONE_TIME_USE})
    if not use.is_dirty:
        is_due = not target.is_closed and reuse.may_release(use, target.provider)
        return replace(target, reserve=Reserve.RELEASE) if is_due else target
    is_novas = target.offer is None and ONE_TIME_USE in target.provider.traits
    if is_novas and use.stage is Stage.ALLOCATED:
        return target  # Nova reserves it before the guest exists, and would meet a conflict.
    has_left = use.awaits_cleaning or use.stage is Stage.LEFT
    if has_left or can_reserve_in_use or ONE_TIME_USE in target.provider.traits:
        return replace(target, reserve=Reserve.ALL, whole=True)
    return target


def _may_be_deleted(snapshot: Snapshot, root: Provider) -> bool:
    """Whether the host is disabled and drained, so that `compute service delete` may come next.

    That leaves behind each provider that has an allocation, and the root with it.
    """
    tenants = snapshot.usage.held_by(HolderKind.GUEST, HolderKind.ALLOCATION)
    return DISABLED in root.traits and not tenants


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
    child: Provider,
    device: Device,
    card: SeenGpu | None,
    is_fenced: bool,
    is_vacated: bool,
    fate: Forecast | None,
) -> Target:
    """Return the target for a provider that the agent did not create.

    Nova keeps a reservation on a PCI provider. It resets one on an mdev parent that exists, so
    there the agent allocates what is free. The trait bridges the moments in which neither holds.
    """
    traits = _traits(card) if device.is_mdev_parent else frozenset()
    if is_fenced and device.is_mdev_parent:
        traits |= {UNHEALTHY}
    target = Target(child, traits, card.address if card else None, forecast=fate)
    if is_fenced and target.may_allocate:
        return replace(target, reserve=Reserve.BY_ALLOCATION)
    return replace(target, reserve=Reserve.ALL if is_fenced or is_vacated else Reserve.NOTHING)


def _name(root: Provider, offer: Offer) -> str:
    return providers.child_name(root.name, providers.Device(offer.function, bool(offer.mdev_type)))


def _traits(card: SeenGpu | None) -> frozenset[str]:
    return card.traits if card else frozenset()
