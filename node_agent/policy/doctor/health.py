"""Reports faults and fences as findings, so that one command shows all that is wrong."""

from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import FaultReason
from node_agent.model.text import sentence
from node_agent.model.usage import Topic
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.health import report, xids


def check(context: AuditContext) -> Iterator[Finding]:
    health = context.snapshot.health
    for address, gpu in health.gpus.items():
        message = f"{address} is {gpu.health}. {gpu.message}"
        remedy = gpu.next_step.message if gpu.next_step else ""
        if gpu.health is Health.UNHEALTHY and gpu.reason != FaultReason.OFF_BUS:
            if not gpu.present:
                remedy = _with_absence(remedy, address, bool(context.guests_of(address)))
            yield Finding(Code.GPU_UNHEALTHY, address, message, remedy)
        elif gpu.health is Health.DEGRADED:
            yield Finding(Code.GPU_DEGRADED, address, message, remedy)
        if gpu.fence and gpu.fence_holds:
            message = sentence(f"{address} is fenced: {gpu.fence.reason}")
            yield Finding(
                Code.GPU_FENCED, address, message, f"It stays fenced until {gpu.fence.until}."
            )
        elif gpu.fence:
            remedy = "Until that is mended, disable the host's compute service to keep guests off."
            message = sentence(report.fence_sentence(gpu, address))
            yield Finding(Code.GPU_STILL_SCHEDULABLE, address, message, remedy)
    for fault in health.switch_faults:
        step = "Restart the guest on that link."
        if xids.stops_fabric(fault.sxid):
            step = "Stop all partitions, and reset every GPU and switch."
        remedy = f"{step} Then run `node-agent unfence {fault.switch} --clear-faults`, or reboot."
        yield Finding(Code.NVSWITCH_FAULT, None, report.switch_sentence(fault), remedy)
    problems = context.host.signals.problems
    if unknown := context.snapshot.usage.unknown.get(Topic.FENCES):
        problems = (unknown.obstacle.cause, *problems)
    for problem in problems:
        yield Finding(Code.HEALTH_NOT_CHECKED, None, problem, "Then run doctor again.")


def _with_absence(remedy: str, address: PciAddress, has_guests: bool) -> str:
    if has_guests:
        return f"Its guests can leave only by cold migration. {remedy}"
    return f"{remedy} If it was removed on purpose, run `node-agent forget {address}`."
