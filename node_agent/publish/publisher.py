"""What every publisher offers, and the little that they tell each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from node_agent.model.finding import Finding
from node_agent.model.health import Effects
from node_agent.model.hypervisor import Hypervisor, StatusPart
from node_agent.model.outcome import Verdict
from node_agent.model.plain_json import Json
from node_agent.model.provider import TreeReading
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

    def withdraw(self) -> list[str]:
        """Take back the agent's work, and return warnings about what stays."""

    def close(self) -> None: ...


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
    """What the publishers have learnt from their servers, for each other and for the agent."""

    hypervisor: Latest[HypervisorFacts] = field(default_factory=Latest)
    trait_names: Latest[frozenset[str]] = field(default_factory=Latest)
    """Those known to exist in Placement."""
    tree: Latest[TreeReading] = field(default_factory=Latest)
    tree_findings: Latest[tuple[Finding, ...]] = field(default_factory=Latest)
    effects: Latest[Effects] = field(default_factory=Latest)
    placement: Latest[Verdict] = field(default_factory=Latest)


@dataclass(frozen=True, slots=True)
class FeatureStatus:
    """The features' share of the Hypervisor's status."""

    conditions: Sequence[str] = ()
    """The conditions of every feature, so that those of one that is switched off are removed."""
    parts: Sequence[Callable[[Snapshot, Json], StatusPart]] = ()
