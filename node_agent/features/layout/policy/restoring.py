"""What the guests had of a card, and which shape gives it back to them."""

from collections import Counter
from collections.abc import Mapping, Sequence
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
    present = {vgpu.uuid or vgpu.function: vgpu for vgpu in vgpus_on(card.gpu)}
    seen = {vgpu.uuid or vgpu.function: vgpu for vgpu in card.record.vgpus} | present
    config = snapshot.host.nova.config
    guess = _only_type(card, shape)
    found = []
    for holding in holdings:
        function = holding.function
        known = seen.get(holding.mdev or function)
        if holding.mdev:
            section = section_for(config, function) if config and function else None
            by_record = known or section
            kind = holding.mdev_type or (by_record.type if by_record else None)
            found.append(Vgpu(function, kind or guess, holding.mdev))
        elif (
            not holding.whole
            and card.gpu.id.vendor == NVIDIA
            and (known or (shape and shape.vgpus))
        ):
            found.append(Vgpu(function, known.type if known else guess))
    is_incomplete = snapshot.host.libvirt.view is None or snapshot.host.libvirt.lacks_guests
    if is_incomplete and (remembered := snapshot.card_of(card.gpu.address)):
        found += (Vgpu(mdev.parent, mdev.type, mdev.uuid) for mdev in remembered.mdevs)
    return tuple(dict.fromkeys(found))


def _only_type(card: Card, shape: Shape | None) -> str | None:
    """Return the shape's vGPU type, if it has just one."""
    if not (shape and shape.vgpus and len(shape.vgpus) == 1):
        return None
    (want,) = vgpu_types.resolve(shape.vgpus, vgpu_types.known(card, ask_driver=False))
    return want.kind.id if want.kind else want.name


def held_as_shown(card: Card) -> tuple[Vgpu, ...]:
    """Return the guests' vGPUs with the parents and the types' ids that the card shows by now."""
    running = {vgpu.uuid: vgpu for vgpu in vgpus_on(card.gpu) if vgpu.uuid}
    kinds = vgpu_types.known(card, ask_driver=False)

    def shown(vgpu: Vgpu) -> Vgpu:
        kind = vgpu_types.resolve({vgpu.type: None}, kinds)[0].kind if vgpu.type else None
        return running.get(vgpu.uuid or "") or replace(vgpu, type=kind.id if kind else vgpu.type)

    return tuple(map(shown, card.held))


def shape_for_guests(card: Card, holdings: Sequence[Holding], layout: Shape | None) -> Shape | None:
    """Return the shape that gives the guests what they lack, or None if they lack nothing.

    That is the shape that they knew, even if the layout has changed or has let go of the card.
    """
    gpu = card.gpu
    present = vgpus_on(gpu)
    candidates = [shape for shape in (card.record.shape, layout) if shape]
    stopped = [holding for holding in holdings if not holding.holder.running]
    if any(holding.whole for holding in stopped):
        if planner.is_passed_through(gpu):
            return None
        return next((shape for shape in candidates if shape.passthrough), None)
    if any(vgpu.type and vgpu not in present for vgpu in card.held):
        return _with_held_vgpus(card, candidates)
    if any(_is_absent_vf(gpu, holding) for holding in stopped):
        as_last_seen = Shape(vfs=card.record.vfs) if card.record.vfs else None
        return next((shape for shape in candidates if shape.vfs or shape.vgpus), as_last_seen)
    return None


def _with_held_vgpus(card: Card, candidates: Sequence[Shape]) -> Shape:
    held = Counter(vgpu.type for vgpu in card.held if vgpu.type)
    beside_present = Counter(vgpu.type for vgpu in {*vgpus_on(card.gpu), *card.held} if vgpu.type)
    for shape in candidates:
        if shape.vgpus and _has_room(card, shape, held):
            return shape
        if not (shape.vgpus or shape.passthrough or shape.vfs == 0):  # Nova creates the mdevs.
            return replace(shape, vgpus=beside_present)
    # No layout has a say in the other vGPUs of a card that it has never had.
    return Shape(vgpus=held if candidates else beside_present)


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
