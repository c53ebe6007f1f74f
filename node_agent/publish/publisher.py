"""The Publisher protocol, and the state that publishers share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

from node_agent.model.finding import Finding
from node_agent.model.health import Effects
from node_agent.model.hypervisor import Hypervisor, StatusPart
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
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
    """Keeps one outside system in sync with the snapshot.

    It reports each change as soon as it is made, and raises an AgentError on failure.
    """

    name: str

    def refresh(self) -> None:
        """Read the server again, so that the next `publish` sees what others have changed."""

    def publish(self, snapshot: Snapshot) -> Verdict:
        """Write the difference between the snapshot and what is known of the server."""

    def withdraw(self) -> list[str]:
        """Undo the agent's changes, and return warnings about any that remain."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class HypervisorFacts:
    """The fields of the Hypervisor object that the agent reacts to."""

    group: str | None = None
    provider_uuid: str | None = None
    terminating: bool = False
    fence_annotation: str | None = None
    maintenance: str | None = None
    onboarding: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    unfence_annotation: str | None = None
    shapes_annotation: str | None = None

    @classmethod
    def of(cls, current: Hypervisor) -> Self:
        return cls(
            current.group,
            current.provider_uuid,
            current.terminating,
            current.fence_annotation,
            current.maintenance,
            current.onboarding,
            current.labels,
            current.unfence_annotation,
            current.shapes_annotation,
        )


@dataclass(frozen=True, slots=True)
class ObservedState:
    """What the publishers have learnt from their servers, for each other and for the agent."""

    hypervisor: Latest[HypervisorFacts] = field(default_factory=Latest)
    announced_fences: Latest[Mapping[PciAddress, str]] = field(default_factory=Latest)
    """Every fence that the watch has shown since the object was last read, with its reason."""
    trait_names: Latest[frozenset[str]] = field(default_factory=Latest)
    """The traits that are known to exist in Placement."""
    tree: Latest[TreeReading] = field(default_factory=Latest)
    tree_findings: Latest[tuple[Finding, ...]] = field(default_factory=Latest)
    effects: Latest[Effects] = field(default_factory=Latest)
    placement: Latest[Verdict] = field(default_factory=Latest)


@dataclass(frozen=True, slots=True)
class FeatureStatus:
    """What the features contribute to the Hypervisor's status."""

    conditions: Sequence[str] = ()
    """The condition types of all features, so that a disabled feature's can be removed."""
    parts: Sequence[Callable[[Snapshot, Json], StatusPart]] = ()
