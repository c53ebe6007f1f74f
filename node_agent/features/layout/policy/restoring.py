"""What the guests had of a card, and which shape gives it back to them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from node_agent.features.layout.model import Card, Shape, Vgpu, vgpus_on
from node_agent.features.layout.policy import planner, vgpu_types
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind, Holding
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.nova.inventory import section_for


def guests_holdings(snapshot: Snapshot, shapes: Mapping[PciAddress, Shape]) -> list[Holding]:
    """Return the guests' holdings. An mdev of an unknown card gets the only card that could do.

    With Placement, it waits instead for its allocation to name the parent.
    """
    holdings = [held for held in snapshot.usage.holdings if held.holder.kind is HolderKind.GUEST]
    with_vgpus = [address for address, shape in shapes.items() if shape.vgpus]
    if len(with_vgpus) != 1 or snapshot.placement:
        return holdings
    return [replace(held, card=with_vgpus[0]) if held.is_unplaced else held for held in holdings]


def held_vgpus(
    card: Card, holdings: Sequence[Holding], shape: Shape | None, snapshot: Snapshot
) -> tuple[Vgpu, ...]:
    """Return the vGPUs that guests name. A type that nothing tells is left None."""
    gpu, config = card.gpu, snapshot.host.nova.config
    seen = {each.uuid or each.function: each for each in (*card.record.vgpus, *vgpus_on(gpu))}
    names = list(shape.vgpus or ()) if shape else []
    kinds = vgpu_types.known(card, ask_driver=False)
    only = vgpu_types.resolve({names[0]: None}, kinds)[0] if len(names) == 1 else None
    guess = (only.kind.id if only.kind else only.name) if only else None

    def of(holding: Holding) -> Iterator[Vgpu]:
        function, known = holding.function, seen.get(holding.mdev or holding.function)
        if holding.mdev:
            section = section_for(config, function) if config and function else None
            kind = holding.mdev_type or (known.type if known else section.type if section else None)
            yield Vgpu(function, kind or guess, holding.mdev)
        elif not holding.whole and gpu.id.vendor == NVIDIA and (known or names):
            yield Vgpu(function, known.type if known else guess)

    found = [vgpu for holding in holdings for vgpu in of(holding)]
    if snapshot.host.libvirt.view is None and (remembered := snapshot.card_of(gpu.address)):
        found += (Vgpu(mdev.parent, mdev.type, mdev.uuid) for mdev in remembered.mdevs)
    return tuple(dict.fromkeys(found))


def held_as_shown(card: Card) -> tuple[Vgpu, ...]:
    """Return the guests' vGPUs with the parents and the types' ids that the card shows by now."""
    running = {each.uuid: each for each in vgpus_on(card.gpu) if each.uuid}
    kinds = vgpu_types.known(card, ask_driver=False)

    def shown(vgpu: Vgpu) -> Vgpu:
        kind = vgpu_types.resolve({vgpu.type: None}, kinds)[0].kind if vgpu.type else None
        return running.get(vgpu.uuid or "") or replace(vgpu, type=kind.id if kind else vgpu.type)

    return tuple(map(shown, card.held))


def shape_for_guests(card: Card, holdings: Sequence[Holding], layout: Shape | None) -> Shape | None:
    """Return the shape that gives the guests what they lack, or None if they lack nothing.

    That is the shape that they knew, even if the layout has changed since.
    """
    gpu, present = card.gpu, vgpus_on(card.gpu)
    candidates = [each for each in (card.record.shape, layout) if each]
    stopped = [each for each in holdings if not each.holder.running]
    if any(each.whole for each in stopped):
        wanted = not planner.is_passed_through(gpu)
        return next((each for each in candidates if each.passthrough and wanted), None)
    if any(each not in present and each.type for each in card.held):
        held = Counter(each.type for each in card.held if each.type)
        for each in candidates:
            if each.vgpus and _has_room(card, each, held):
                return each
            if not (each.vgpus or each.passthrough or each.vfs == 0):  # Nova creates the mdevs.
                all_vgpus = Counter(v.type for v in {*present, *card.held} if v.type)
                return replace(each, vgpus=all_vgpus)
        return Shape(vgpus=held)
    if any(_is_absent_vf(gpu, each) for each in stopped):
        return next((each for each in candidates if each.vfs or each.vgpus), None)
    return None


def _is_absent_vf(gpu: Gpu, holding: Holding) -> bool:
    return bool(holding.function and not holding.whole and not gpu.vfs and gpu.total_vfs)


def _has_room(card: Card, shape: Shape, held: Mapping[str, int]) -> bool:
    wants = vgpu_types.resolve(shape.vgpus or {}, vgpu_types.known(card, ask_driver=False))
    if not all(want.kind for want in wants):  # The card shows its types only later.
        return shape == card.record.shape or not card.record.kinds
    return all(
        any(want.covers(kind) and count <= (want.count or count) for want in wants)
        for kind, count in held.items()
    )
