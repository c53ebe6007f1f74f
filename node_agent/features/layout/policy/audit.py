"""Compares nova.conf with the layout, and says when nova-compute needs a restart."""

from collections import Counter
from collections.abc import Iterator, Sequence

from node_agent.features.layout.model import CardRecord, Layout, Record, Shape, vgpus_on
from node_agent.features.layout.policy import selection, vgpu_types
from node_agent.model.errors import AgentError
from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.inventory import configured_parents

_GENERATE = (
    "Once the card has its layout, run `node-agent generate nova-conf --output FILE`, and restart "
    "nova-compute."
)


def differences(layout: Layout, record: Record, snapshot: Snapshot) -> Iterator[Finding]:
    context = AuditContext(snapshot, builds=False)
    if not context.config_is_whole:
        return
    for gpu in context.gpus:
        try:
            entry = selection.entry_for(layout, gpu, snapshot)
            offered = entry and _difference(context, gpu, entry.shape, record.of(gpu))
        except AgentError:
            continue  # `layout show` says why the entry does not fit.
        if entry and offered:
            message = (
                f"The layout {layout.name} makes {gpu.address} {entry.shape}, and nova.conf offers "
                f"{offered}."
            )
            yield Finding(Code.LAYOUT_NOVA_DIFFERS, gpu.address, message, _GENERATE)


def unpicked(layout: Layout, snapshot: Snapshot) -> Iterator[Finding]:
    if error := selection.why_it_picks_nothing(layout, snapshot):
        remedy = "Then check it with `node-agent layout show`."
        yield Finding(Code.LAYOUT_PICKS_NO_GPU, None, str(error), remedy)


def restarts(
    record: Record, snapshot: Snapshot, started: float, edited: tuple[float, str] | None
) -> Iterator[Finding]:
    """`started` is nova-compute's start, and `edited` the latest change to its GPU options."""
    context = AuditContext(snapshot, builds=False)
    remedy = "Restart nova-compute. Guests keep running."
    if edited and edited[0] > started:
        message = f"{edited[1]} has changed since nova-compute started."
        yield Finding(Code.NOVA_RESTART_NEEDED, None, message, remedy)
        return
    for gpu in context.gpus:
        if (record.of(gpu).changed_at or 0) > started and context.passed_through(gpu):
            message = (
                f"{gpu.address} has been reshaped since nova-compute started, which keeps its list "
                "of PCI devices."
            )
            yield Finding(Code.NOVA_RESTART_NEEDED, gpu.address, message, remedy)


def _difference(context: AuditContext, gpu: Gpu, shape: Shape, record: CardRecord) -> str | None:
    """Say what nova.conf offers of the card, if that is not what the layout makes."""
    given = [function.address for function in context.given_out(gpu)]
    types = sorted({section.type for _, section in configured_parents(context.config, gpu)})
    if shape.passthrough:
        return None if gpu.address in given else _offer(types, given)
    if not (shape.vgpus or shape.vfs):
        return None
    if gpu.address in given:
        return "the whole card"
    if not shape.vgpus:
        unoffered = gpu.vfs and not (given or types) and gpu.id.vendor != NVIDIA
        return "nothing of it" if unoffered else None
    present = vgpus_on(gpu)
    wants = vgpu_types.resolve(
        shape.vgpus, vgpu_types.merge(record.kinds, vgpu_types.shown_by(gpu))
    )
    is_applied = record.shape == shape and bool(present)
    if not gpu.mdev_types:
        # Nova takes one resource class from a card, so the VFs of any one type will do.
        by_type = [{v.function for v in present if want.covers(v.type)} for want in wants]
        return _offer(types, given) if is_applied and set(given) not in by_type else None
    wanted_types = sorted(want.kind.id for want in wants if want.kind)
    if len(wanted_types) == len(wants) and wanted_types != types:
        return _offer(types, given)
    totals = Counter[str | None]()
    for offer in context.mdev_offers(gpu):
        totals[offer.mdev_type] += offer.total
    on_vfs = not gpu.physical.mdev_available  # Nova cannot limit a card that is its own parent.
    if is_applied and on_vfs and totals != Counter(vgpu.type for vgpu in present):
        return listed(f"{count} of {kind}" for kind, count in totals.items()) or "nothing of it"
    return None


def _offer(types: list[str], functions: Sequence[PciAddress]) -> str:
    if types:
        return f"the mdev type {listed(types)}"
    return listed(functions) if functions else "nothing of it"
