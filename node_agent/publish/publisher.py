"""What every publisher offers, and the little that they tell each other."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, Self, TypeVar

from node_agent.model.fabric import Snapshot
from node_agent.model.finding import Finding
from node_agent.model.health import Effects
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.intent import Intent
from node_agent.model.outcome import Verdict

T = TypeVar("T")

DECOMMISSIONED = Verdict(
    True,
    "Decommissioned",
    "The host is decommissioned, so nothing is offered until it is onboarded.",
)


class Publisher(Protocol):
    """A failure is an AgentError. Each change is reported as soon as it is made."""

    name: str

    def refresh(self) -> None:
        """Read the server again, so that the next `publish` sees what others have changed."""

    def publish(self, intent: Intent) -> Verdict:
        """Write the difference between the intent and what is known of the server."""

    def withdraw(self) -> None: ...

    def close(self) -> None: ...


class ObjectPublisher(Publisher, Protocol):
    def follow(self, on_change: Callable[[], None]) -> None:
        """From now on, call back when others change what the agent acts on."""

    def remove_traits(self) -> Verdict | None:
        """Returns what keeps the agent's traits in the spec, if anything does."""


class Latest(Generic[T]):
    """A value that one publisher sets and another reads. None until it is known."""

    def __init__(self) -> None:
        self.value: T | None = None
        self.tried = threading.Event()
        self._known = threading.Event()
        self._listeners: list[Callable[[], None]] = []

    def subscribe(self, on_change: Callable[[], None]) -> None:
        self._listeners.append(on_change)

    def wait(self) -> T:
        self._known.wait()
        assert self.value is not None
        return self.value

    def set(self, value: T) -> None:
        changed, self.value = value != self.value, value
        self._known.set()
        self.tried.set()
        for listener in self._listeners if changed else ():
            listener()


@dataclass(frozen=True, slots=True)
class HypervisorFacts:
    group: str | None = None
    provider_uuid: str | None = None
    terminating: bool = False
    fence_annotation: str | None = None
    maintenance: str | None = None
    onboarding: str | None = None

    @classmethod
    def of(cls, current: Hypervisor) -> Self:
        return cls(
            current.group,
            current.provider_uuid,
            current.terminating,
            current.fence_annotation,
            current.maintenance,
            current.onboarding,
        )


@dataclass(frozen=True, slots=True)
class Exchange:
    hypervisor: Latest[HypervisorFacts] = field(default_factory=Latest)
    trait_names: Latest[frozenset[str]] = field(default_factory=Latest)
    """Those known to exist in Placement."""
    tree_findings: Latest[tuple[Finding, ...]] = field(default_factory=Latest)
    effects: Latest[Effects] = field(default_factory=Latest)
    koordinator: Latest[Verdict] = field(default_factory=Latest)
    placement: Latest[Verdict] = field(default_factory=Latest)
    fabric: Latest[Snapshot] = field(default_factory=Latest)
