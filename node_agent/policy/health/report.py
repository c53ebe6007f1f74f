"""Health and fences, as the status and the commands show them."""

from node_agent.model.gpu import Health
from node_agent.model.health import GpuHealth, HostHealth
from node_agent.model.history import SwitchFault
from node_agent.model.outcome import Verdict
from node_agent.model.text import counted, timestamp
from node_agent.policy.health import xids
from node_agent.status import FenceStatus


def fences(health: HostHealth) -> list[FenceStatus]:
    return [
        FenceStatus(
            pci_address=str(address),
            sources=list(fence.sources),
            reason=fence.reason,
            since=timestamp(fence.since),
            until=fence.until,
            lifts_at=timestamp(fence.lifts_at) if fence.lifts_at else None,
            enforced=gpu.is_fenced,
            effective=fence.effect.effective,
            method=fence.effect.method,
            depends_on=fence.effect.depends_on,
        )
        for address, gpu in health.gpus.items()
        if (fence := gpu.fence)
    ]


def standing(gpu: GpuHealth) -> str | None:
    """Return the words for a GPU that should be out of scheduling, or None for any other."""
    if gpu.fence is None:
        return None
    return "fenced" if gpu.fence_holds else "still schedulable"


def fence_sentence(gpu: GpuHealth, name: object) -> str:
    """Return a sentence that says until when the GPU is fenced, or why it is not."""
    (fence,) = fences(HostHealth({gpu.address: gpu}))
    return published_fence_sentence(fence, name)


def published_fence_sentence(fence: FenceStatus, name: object) -> str:
    if fence.effective:
        return f"{name} is fenced until {fence.until}. Reason: {fence.reason}"
    why = f"It should not be, for this reason: {fence.reason}"
    return f"{name} is still schedulable. {fence.depends_on} {why}"


def switch_sentence(fault: SwitchFault) -> str:
    outcome = "the whole fabric is down" if xids.stops_fabric(fault.sxid) else "a link may be down"
    return f"The NVSwitch {fault.switch} logged the fatal SXid {fault.sxid}, so {outcome}."


def verdict(health: HostHealth) -> Verdict:
    gpus = list(health.gpus.values())
    faulty = [
        gpu for level in (Health.UNHEALTHY, Health.DEGRADED) for gpu in gpus if gpu.health is level
    ]
    others = [*health.others, *map(switch_sentence, health.switch_faults)]
    lines = [*others, *map(_line, faulty)]
    lines = lines or [f"No fault is known on {counted(len(gpus), 'GPU')}."]
    lines += (
        f"{gpu.address} is {standing(gpu)}." for gpu in gpus if gpu.fence and gpu not in faulty
    )
    message = " ".join((*lines, *health.notes))
    if others or faulty:
        worst = Health.UNHEALTHY if others else faulty[0].health
        return Verdict(False, worst.value, message)
    return Verdict(True, "HealthyWithNotes" if health.notes else "Healthy", message)


def _line(gpu: GpuHealth) -> str:
    fence = f" and {standing(gpu)}" if gpu.fence else ""
    return f"{gpu.address} is {gpu.health}{fence}. {gpu.message}"
