"""The changes of each GPU's health and fence since they were last announced."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from node_agent.model.gpu import Health
from node_agent.model.health import GpuHealth, HostHealth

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


def since(announced: Mapping[str, str], health: HostHealth) -> list[Transition]:
    """Return what differs from `announced`.

    Unknown health counts as healthy, because an idle card under vfio-pci sleeps between guests.
    """
    current = {each.topic: each for gpu in health.gpus.values() for each in _about(gpu)}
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


def _about(gpu: GpuHealth) -> Iterator[Transition]:
    name, topic = f"{gpu.address} ({gpu.vendor} {gpu.model})", str(gpu.address)
    if gpu.health in _FAULTY:
        message = f"{name} is {gpu.health}. {gpu.message}"
        yield Transition(topic, f"{gpu.health} {gpu.reason}", f"GPU{gpu.health}", message)
    else:
        yield Transition(topic, None, "GPUHealthy", f"{name} has no fault any more.")
    topic, fence = f"{topic}/fence", gpu.fence
    if fence is None:
        yield Transition(topic, None, "GPUUnfenced", f"{name} is no longer fenced.")
    elif fence.withheld:
        message = f"{name} stays schedulable: {fence.withheld}"
        yield Transition(topic, "withheld", "GPUFenceWithheld", message)
    else:
        message = f"{name} is fenced until {fence.until}. Reason: {fence.reason}"
        yield Transition(topic, "fenced", "GPUFenced", message)
