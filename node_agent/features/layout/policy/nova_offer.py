"""Compares what Nova offers of a card, by its options and in Placement, with what the card is."""

from collections import Counter
from collections.abc import Collection, Sequence

from node_agent.features.layout.model import CardRecord, FormerOffer, Shape, vgpus_on
from node_agent.features.layout.policy import planner, vgpu_types
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, one_line
from node_agent.policy import holders, providers
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.inventory import configured_parents
from node_agent.policy.providers import Device

NOTHING = "nothing of it"

_Stock = Counter[tuple[bool, str]]
"""A card's totals, by whether they are of mdevs, and by resource class."""


def has_nova(context: AuditContext) -> bool:
    """Whether it is nova-compute that offers this host's cards."""
    placement = context.snapshot.placement
    root = placement.tree.root if placement and placement.tree else None
    is_seen = not context.host.nova.absent or bool(root and providers.is_novas(root))
    return is_seen and not context.builds


def former(context: AuditContext, gpu: Gpu, record: CardRecord) -> FormerOffer:
    """Return what to remember of a card that is about to get another shape."""
    if record.awaits_nova:  # Nova still has what it had before an earlier change.
        return record.awaits_nova
    types = {vgpu.type for vgpu in vgpus_on(gpu) or record.vgpus if vgpu.type}
    classes = {name for is_mdev, name in _reported(context.snapshot, gpu) if not is_mdev}
    return FormerOffer(tuple(sorted(types)), tuple(sorted(classes or _pci_classes(context, gpu))))


def is_made(gpu: Gpu, shape: Shape, record: CardRecord) -> bool:
    """Whether sysfs shows that the card has been given this shape."""
    if shape.passthrough:
        return planner.is_passed_through(gpu)
    if shape.vgpus:
        return record.shape == shape and bool(vgpus_on(gpu))
    return record.shape == shape and shape.vfs in (None, len(gpu.vfs))


def in_options(context: AuditContext, gpu: Gpu, shape: Shape, record: CardRecord) -> str | None:
    """Say what nova.conf offers of the card, if that is not this shape."""
    given = [function.address for function in context.given_out(gpu)]
    types = sorted({section.type for _, section in configured_parents(context.config, gpu)})
    if shape.passthrough:
        return None if gpu.address in given else _offer(types, given)
    if gpu.address in given and (shape.vgpus or shape.vfs or shape.mig):
        return "the whole card"
    if not shape.vgpus:
        is_unoffered = shape.vfs and gpu.vfs and gpu.id.vendor != NVIDIA
        return NOTHING if is_unoffered and not (given or types) else None
    present = vgpus_on(gpu)
    kinds = vgpu_types.merge(record.kinds, vgpu_types.shown_by(gpu))
    wants = vgpu_types.resolve(shape.vgpus, kinds)
    is_applied = is_made(gpu, shape, record)
    if not gpu.mdev_types:
        # Nova takes one resource class from a card, so the VFs of any one type will do.
        by_type = [{v.function for v in present if want.covers(v.type)} for want in wants]
        if is_applied and set(given) not in by_type:
            return _offer(types, given)
        return _former_class(gpu, record, _pci_classes(context, gpu))
    wanted_types = sorted(want.kind.id for want in wants if want.kind)
    if len(wanted_types) == len(wants) and wanted_types != types:
        return _offer(types, given)
    totals = Counter[str | None]()
    for offer in context.mdev_offers(gpu):
        totals[offer.mdev_type] += offer.total
    on_vfs = not gpu.physical.mdev_available  # Nova cannot limit a card that is its own parent.
    if is_applied and on_vfs and totals != Counter(vgpu.type for vgpu in present):
        return listed(f"{count} of {kind}" for kind, count in totals.items()) or NOTHING
    return None


def in_placement(
    context: AuditContext, gpu: Gpu, record: CardRecord, ignored: Sequence[Provider] = ()
) -> str | None:
    """Say what Placement offers of the card, if that is not what it should."""
    reported = _reported(context.snapshot, gpu, ignored)
    if context.host.nova.config:
        is_right = reported == _forecast(context, gpu)
    else:
        is_right = _suits(gpu, record, reported)
    if is_right:
        return None
    return (
        listed(f"{n} of {one_line(name)}" for (_, name), n in sorted(reported.items())) or NOTHING
    )


def left_behind(context: AuditContext, gpu: Gpu) -> list[Provider]:
    """Return the card's mdev providers that Nova no longer looks after, and never removes."""
    if not context.config_is_whole:
        parents = {parent.address for parent in gpu.mdev_parents}
    else:
        parents = {parent.address for parent, _ in configured_parents(context.config, gpu)}
    found = of_card(context.snapshot, gpu.address)
    return [p for p, device in found if device.is_mdev_parent and device.function not in parents]


def of_card(snapshot: Snapshot, card: PciAddress) -> list[tuple[Provider, Device]]:
    """Return the providers that have any inventory of the card."""
    tree = snapshot.placement.tree if snapshot.placement else None
    found = holders.gpu_providers(snapshot, tree) if tree else ()
    return [(p, device) for p, device, address in found if address == card and p.inventories]


def unreported(snapshot: Snapshot) -> list[PciAddress]:
    """Return the cards of which Nova's options offer a class that Placement lacks."""
    return sorted(
        {
            offer.gpu
            for offer in snapshot.offering.offers
            if offer.gpu not in snapshot.offering.unsure
            and not any(
                offer.resource_class in p.inventories for p, _ in of_card(snapshot, offer.gpu)
            )
        }
    )


def _reported(snapshot: Snapshot, gpu: Gpu, ignored: Sequence[Provider] = ()) -> _Stock:
    stock = _Stock()
    for provider, device in of_card(snapshot, gpu.address):
        for name, inventory in provider.inventories.items():
            if provider not in ignored:
                stock[device.is_mdev_parent, name] += inventory.total
    return stock


def _forecast(context: AuditContext, gpu: Gpu) -> _Stock:
    stock = _Stock()
    for offer in context.offers_of(gpu.address):
        stock[bool(offer.mdev_type), offer.resource_class] += offer.total
    return stock


def _suits(gpu: Gpu, record: CardRecord, reported: _Stock) -> bool:
    """Judge by Placement alone, where the agent cannot read Nova's options."""
    totals = Counter[bool]()
    for (is_mdev, _), total in reported.items():
        totals[is_mdev] += total
    if gpu.mdevs:
        room = sum(
            gpu.physical.mdev_available.get(kind) or 0 for kind in {m.type or "" for m in gpu.mdevs}
        )
        return not totals[False] and totals[True] == len(gpu.mdevs) + room
    if totals[True] and not gpu.mdev_types:
        return False
    if by_type := Counter(vgpu.type for vgpu in vgpus_on(gpu)):
        classes = [name for _, name in reported]
        return totals[False] in by_type.values() and not _former_class(gpu, record, classes)
    return totals[False] in (0, len(gpu.vfs) or 1)


def _pci_classes(context: AuditContext, gpu: Gpu) -> set[str]:
    return {
        context.matches[f.address].resource_class
        for f in context.given_out(gpu)
        if f.address in context.matches
    }


def _former_class(gpu: Gpu, record: CardRecord, classes: Collection[str]) -> str | None:
    """Nova cannot see a vendor VFIO type, so the old type's flavors would boot on the new one."""
    before = record.awaits_nova
    types = {vgpu.type for vgpu in vgpus_on(gpu)}
    if before is None or types & set(before.types):
        return None
    kept = sorted(set(classes) & set(before.classes))
    return f"it as {listed(map(one_line, kept))}, the class of its former shape" if kept else None


def _offer(types: list[str], functions: Sequence[PciAddress]) -> str:
    if types:
        return f"the mdev type {listed(types)}"
    return listed(functions) if functions else NOTHING
