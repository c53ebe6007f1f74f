"""Compares nova.conf with the layout, and says when nova-compute needs a restart."""

from collections.abc import Iterator
from dataclasses import replace

from node_agent.features.layout.model import Layout, Record, Restart, RestartStage
from node_agent.features.layout.policy import awaiting, nova_offer, selection
from node_agent.features.layout.policy.awaiting import NovaProcess
from node_agent.model.errors import AgentError
from node_agent.model.finding import Code, Finding
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor.context import AuditContext

_GENERATE = (
    "Once the card has its layout, run `node-agent generate nova-conf --output FILE`, and restart "
    "nova-compute."
)
_OF_A_STALE_TREE = frozenset(
    {
        *(Code.PROVIDER_MISSING, Code.PROVIDER_DUPLICATE),
        *(Code.PROVIDER_OVERSTOCKED, Code.PROVIDER_DEVICE_GONE),
    }
)
_OF_STALE_OPTIONS = _OF_A_STALE_TREE | {
    *(Code.MDEV_TYPE_UNCONFIGURED, Code.MDEV_TYPE_UNAVAILABLE, Code.MDEV_TYPE_UNSUPPORTED),
    *(Code.MDEV_ADDRESS_UNKNOWN, Code.MDEV_ON_VENDOR_VFIO, Code.MAX_INSTANCES_TOO_LOW),
    *(Code.VFS_DISABLED, Code.VGPU_OVERCOMMITTED, Code.VF_WITHOUT_VGPU_TYPE, Code.VF_TYPES_MIXED),
    *(Code.PASSTHROUGH_PF_HAS_VFS, Code.DEVICE_ON_WRONG_DRIVER, Code.UNMANAGED_DEVICE_NOT_BOUND),
    *(Code.DEVICE_SPEC_UNMATCHED, Code.ALIAS_UNMATCHED, Code.ALIAS_FOR_OTHER_HOSTS),
    *(Code.GPU_NOT_OFFERED, Code.GPU_OFFERED_TWICE, Code.DEVICE_OPEN_ON_HOST),
    *(Code.IOMMU_GROUP_NOT_VIABLE, Code.GPU_NOT_CLEANED, Code.NOVA_RESTART_NEEDED),
}


def of_nova(
    layout: Layout | None,
    record: Record,
    snapshot: Snapshot,
    nova: NovaProcess,
    restart: Restart | None,
) -> list[Finding]:
    """Report what Nova has yet to follow. `restart` is None where the site restarts Nova."""
    context = AuditContext(snapshot, builds=False)
    found = [*(_differences(layout, record, context) if layout else ())]
    found += _restarts(record, context, nova)
    if restart is None:
        return found
    # The agent mends these itself, so only how that stands is news.
    waiting = [gpu.address for gpu in context.gpus if record.of(gpu).awaits_nova]
    others = [f for f in found if f.code is Code.NOVA_RESTART_NEEDED or f.explains]
    if not waiting:
        return others
    own = _of_restart(restart)
    return [
        *(finding for finding in others if finding.device not in (None, *waiting)),
        *(replace(own, device=card) for card in waiting),
    ]


def unpicked(layout: Layout, snapshot: Snapshot) -> Iterator[Finding]:
    if error := selection.why_it_picks_nothing(layout, snapshot):
        remedy = "Then check it with `node-agent layout show`."
        yield Finding(Code.LAYOUT_PICKS_NO_GPU, None, str(error), remedy)


def _differences(layout: Layout, record: Record, context: AuditContext) -> Iterator[Finding]:
    for gpu in context.gpus if context.config_is_whole else ():
        remembered = record.of(gpu)
        try:
            entry = selection.entry_for(layout, gpu, context.snapshot)
            offered = entry and nova_offer.in_options(context, gpu, entry.shape, remembered)
        except AgentError:
            continue  # `layout show` says why the entry does not fit.
        if entry and offered:
            message = (
                f"The layout {layout.name} makes {gpu.address} {entry.shape}, and nova.conf offers "
                f"{offered}."
            )
            finding = Finding(Code.LAYOUT_NOVA_DIFFERS, gpu.address, message, _GENERATE)
            if nova_offer.is_made(gpu, entry.shape, remembered):
                finding = replace(finding, remedy=awaiting.REGENERATE, explains=_OF_STALE_OPTIONS)
            yield finding


def _restarts(record: Record, context: AuditContext, nova: NovaProcess) -> Iterator[Finding]:
    needed = Finding(
        Code.NOVA_RESTART_NEEDED, None, "", awaiting.RESTART, explains=_OF_A_STALE_TREE
    )
    if path := nova.stale_file():
        yield replace(needed, message=f"{path} has changed since nova-compute started.")
        return
    for gpu in context.gpus:
        if nova.predates(record.of(gpu).changed_at) and context.passed_through(gpu):
            message = (
                f"{gpu.address} has been reshaped since nova-compute started, which keeps its list "
                "of PCI devices."
            )
            yield replace(needed, device=gpu.address, message=message)


def _of_restart(restart: Restart) -> Finding:
    if restart.stage in (RestartStage.FAILED, RestartStage.REFUSED):
        code = Code.NOVA_RESTART_FAILED
        message = restart.message
        remedy = "The card stays fenced until then."
    else:
        code = Code.NOVA_RESTART_UNDER_WAY
        message = "The card has its layout, and the agent is bringing Nova along."
        remedy = "`node-agent layout show` says how far that has come."
    return Finding(code, None, message, remedy, explains=_OF_STALE_OPTIONS)
