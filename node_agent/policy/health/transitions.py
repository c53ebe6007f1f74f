"""The changes of each GPU's health and fence since they were last announced."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from node_agent.model.gpu import Health
from node_agent.model.health import AWAITS_NOVA, PENDING, Fence, GpuHealth
from node_agent.model.provider import NOT_READ_YET
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.health import report

_FAULTY = (Health.DEGRADED, Health.UNHEALTHY)


@dataclass(frozen=True, slots=True)
class Transition:
    """One change to announce, as an Event or a log line."""

    topic: str
    """The GPU's address for its health, or the address and "/fence" for its fence."""
    summary: str | None
    """A summary to store and compare the next state with. None when all is well again."""
    reason: str
    message: str

    @property
    def address(self) -> str:
        return self.topic.partition("/")[0]


def since(announced: Mapping[str, str], snapshot: Snapshot) -> list[Transition]:
    """Return what differs from `announced`.

    Unknown health counts as healthy, because an idle card may be powered off between guests.
    """
    found = (_about(gpu, announced, snapshot) for gpu in snapshot.health.gpus.values())
    current = {each.topic: each for of_gpu in found for each in of_gpu}
    changed = [each for topic, each in current.items() if announced.get(topic) != each.summary]
    for topic in sorted(announced.keys() - current.keys()):
        message = f"{topic.partition('/')[0]} was forgotten or has moved, and is no longer listed."
        changed.append(Transition(topic, None, "GPUForgotten" if "/" not in topic else "", message))
    return changed


def note(announced: dict[str, str], topic: str, summary: str | None) -> None:
    """Record what was announced for a topic."""
    if summary is None:
        announced.pop(topic, None)
    else:
        announced[topic] = summary


def _is_unsettled(fence: Fence, snapshot: Snapshot) -> bool:
    """Whether it will soon be known if the fence holds, so that nothing is said yet."""
    # Until Placement has been read, the effect is the one that an earlier run has stored.
    is_stale = snapshot.placement_error is NOT_READ_YET and not fence.effect.effective
    return is_stale or fence.effect in (PENDING, AWAITS_NOVA)


def _about(
    gpu: GpuHealth, announced: Mapping[str, str], snapshot: Snapshot
) -> Iterator[Transition]:
    slot = f", slot {gpu.slot}" if gpu.slot else ""
    name, topic = f"{gpu.address} ({gpu.vendor} {gpu.model}{slot})", str(gpu.address)
    guests = snapshot.usage.guests_on(gpu.address) if gpu.fence or gpu.health in _FAULTY else ()
    hurt = f"Instances on it: {listed((each.id for each in guests), 8)}. " if guests else ""
    if gpu.health in _FAULTY:
        message = f"{name} is {gpu.health}. {gpu.message} {hurt}"
        message += f"Next step: {gpu.next_step.action}." if gpu.next_step else ""
        yield Transition(topic, f"{gpu.health} {gpu.reason}", f"GPU{gpu.health}", message)
    else:
        yield Transition(topic, None, "GPUHealthy", f"{name} has no fault any more.")
    topic, fence = f"{topic}/fence", gpu.fence
    if fence is None:
        yield Transition(topic, None, "GPUUnfenced", f"{name} has no fence any more.")
    elif _is_unsettled(fence, snapshot):
        yield Transition(topic, announced.get(topic), "", "")
    else:
        summary, reason = "ineffective", "GPUStillSchedulable"
        if gpu.fence_holds:
            summary, reason = "fenced", "GPUFenced"
        elif fence.withheld:
            summary, reason = "withheld", "GPUFenceWithheld"
        message = report.fence_sentence(gpu, name)
        yield Transition(
            topic, summary, reason, f"{message.rstrip('.')}. {hurt}".rstrip() if hurt else message
        )
