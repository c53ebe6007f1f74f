"""What would go wrong if nova-compute were restarted with other options."""

from collections.abc import Iterator
from dataclasses import dataclass

from node_agent.model.finding import Code
from node_agent.model.nova import NovaConfig, NovaReading
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Offer, Snapshot
from node_agent.model.usage import HolderKind
from node_agent.policy import holders
from node_agent.policy.nova import inventory, matching

_STOPS_THE_START = {
    *(Code.NOVA_CONFIG_MISSING, Code.NOVA_CONFIG_SYNTAX, Code.NOVA_CONFIG_ENCODING),
    *(Code.DEVICE_SPEC_INVALID, Code.ALIAS_INVALID, Code.MDEV_CONFIG_INVALID),
}
_LEAVE_IT = "Leave that card as it is until it is free."


@dataclass(frozen=True, slots=True)
class _Share:
    """How the options offer a held function."""

    resource_class: str
    mdev_type: str | None = None
    is_whole: bool = False


def has_reported_pci(snapshot: Snapshot) -> bool:
    """Whether Nova has PCI providers, or may have."""
    config = snapshot.host.nova.config
    return bool(config and config.report_in_placement) or _has_pci_providers(snapshot)


def held_offers(snapshot: Snapshot) -> list[Offer]:
    """Return what Nova offers of the cards that are in use, with the classes that Placement has."""
    if snapshot.host.nova.config is None:
        return []
    held = _held_cards(snapshot)
    reported = _reported_classes(snapshot)
    return [
        Offer(
            offer.gpu,
            offer.function,
            reported.get((offer.function, bool(offer.mdev_type)), offer.resource_class),
            offer.total,
            offer.mdev_type,
        )
        for offer in snapshot.offering.offers
        if offer.gpu in held
    ]


def problems(snapshot: Snapshot, planned: NovaReading) -> list[str]:
    """Say why nova-compute would not start with these options, or would fail its guests."""
    found = [f"{f.message} {f.remedy}" for f in planned.findings if f.code in _STOPS_THE_START]
    config = planned.config
    if config is None:
        return found
    matches = matching.match(config.specs, snapshot.host.functions)
    if config.report_in_placement:
        found += inventory.steps_before_reporting(config, matches)
    elif _has_pci_providers(snapshot):
        found.append("Nova has PCI providers, so [pci] report_in_placement must stay on.")
    found += _changes_to_held_cards(snapshot, config)
    return list(dict.fromkeys(found))


def _changes_to_held_cards(snapshot: Snapshot, planned: NovaConfig) -> Iterator[str]:
    present = snapshot.host.nova.config
    if present is None:
        return
    before = _shares(snapshot, present)
    after = _shares(snapshot, planned)
    classes = {(o.function, bool(o.mdev_type)): o.resource_class for o in held_offers(snapshot)}
    for card, function, is_mdev in _held_functions(snapshot):
        key = (function if is_mdev else card), is_mdev
        old = before.get(key)
        new = after.get(key)
        if old is None:
            continue
        if new is None:
            yield f"{function} is in use, and would no longer be offered. {_LEAVE_IT}"
        elif (old.mdev_type, old.is_whole) != (new.mdev_type, new.is_whole):
            yield f"{function} is in use, and would be offered as something else. {_LEAVE_IT}"
        elif classes.get(key, new.resource_class) != new.resource_class:
            change = f"from {classes[key]} to {new.resource_class}"
            yield f"{function} is in use, and its class would change {change}. {_LEAVE_IT}"


def _shares(snapshot: Snapshot, config: NovaConfig) -> dict[tuple[PciAddress, bool], _Share]:
    """Return how each mdev parent is offered, and each card as PCI devices."""
    found = {}
    for offer in inventory.mdev_offers(config, snapshot.host.gpus):
        found[offer.function, True] = _Share(offer.resource_class, offer.mdev_type)
    for match in matching.match(config.specs, snapshot.host.functions):
        found[match.card, False] = _Share(match.resource_class, is_whole=not match.function.physfn)
    return found


def _held_functions(snapshot: Snapshot) -> Iterator[tuple[PciAddress, PciAddress, bool]]:
    """Yield the card, the function and whether that is an mdev parent, for all that is in use."""
    for held in snapshot.usage.holdings:
        if held.holder.kind is HolderKind.GUEST and held.card and held.function:
            yield held.card, held.function, bool(held.mdev)
    tree = snapshot.placement.tree if snapshot.placement else None
    for provider, device, card in holders.gpu_providers(snapshot, tree) if tree else ():
        if tree and tree.allocations.get(provider.uuid):
            yield card, device.function, device.is_mdev_parent


def _held_cards(snapshot: Snapshot) -> set[PciAddress]:
    return {card for card, _, _ in _held_functions(snapshot)}


def _reported_classes(snapshot: Snapshot) -> dict[tuple[PciAddress, bool], str]:
    tree = snapshot.placement.tree if snapshot.placement else None
    return {
        (device.function, device.is_mdev_parent): min(provider.inventories)
        for provider, device, _ in (holders.gpu_providers(snapshot, tree) if tree else ())
        if provider.inventories
    }


def _has_pci_providers(snapshot: Snapshot) -> bool:
    tree = snapshot.placement.tree if snapshot.placement else None
    return any(
        matching.MANAGED_BY_NOVA in child.traits for child in (tree.children if tree else ())
    )
