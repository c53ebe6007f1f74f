"""What every publisher offers, and the little that they tell each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, Self

from node_agent.features.fabric.model import FabricView
from node_agent.model.finding import Finding
from node_agent.model.health import Effects
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.threads import Latest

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

    def publish(self, snapshot: Snapshot) -> Verdict:
        """Write the difference between the snapshot and what is known of the server."""

    def withdraw(self) -> None: ...

    def close(self) -> None: ...


class ObjectPublisher(Publisher, Protocol):
    def follow(self, on_change: Callable[[], None]) -> None:
        """From now on, call back when others change what the agent acts on."""

    def remove_traits(self) -> Verdict | None:
        """Returns what keeps the agent's traits in the spec, if anything does."""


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
class ObservedState:
    hypervisor: Latest[HypervisorFacts] = field(default_factory=Latest)
    trait_names: Latest[frozenset[str]] = field(default_factory=Latest)
    """Those known to exist in Placement."""
    tree_findings: Latest[tuple[Finding, ...]] = field(default_factory=Latest)
    effects: Latest[Effects] = field(default_factory=Latest)
    koordinator: Latest[Verdict] = field(default_factory=Latest)
    placement: Latest[Verdict] = field(default_factory=Latest)
    fabric: Latest[FabricView] = field(default_factory=Latest)
