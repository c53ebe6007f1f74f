"""Placement's resource providers, and the agent's record of what it did to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.errors import AgentError, Unreachable


@dataclass(frozen=True, slots=True)
class Inventory:
    total: int
    max_unit: int
    reserved: int = 0
    min_unit: int = 1
    step_size: int = 1
    allocation_ratio: float = 1.0


@dataclass(frozen=True, slots=True)
class Provider:
    uuid: str
    name: str
    parent_uuid: str | None = None
    generation: int = 0
    traits: frozenset[str] = frozenset()
    inventories: Mapping[str, Inventory] = field(default_factory=dict)


@dataclass(slots=True)
class TreeLedger:
    """The agent's own work in one provider tree, by provider UUID."""

    root_name: str
    traits: dict[str, set[str]] = field(default_factory=dict)
    reserved_before: dict[str, dict[str, int]] = field(default_factory=dict)
    """For a provider that the agent closed: what was reserved until then, by resource class."""
    classes: dict[str, set[str]] = field(default_factory=dict)
    found_for: str | None = None
    """The configured name for which this root was last found, however it is named itself."""
    reopening: dict[str, int] = field(default_factory=dict)
    """The generation of a closed provider to which the agent has sent its reopening."""


@dataclass(frozen=True, slots=True)
class ProviderTree:
    """This host's providers and their allocations, as they were read."""

    name: str
    """The name by which the root was looked for."""
    root: Provider | None = None
    children: tuple[Provider, ...] = ()
    allocations: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By provider UUID: how much each consumer has."""


@dataclass(frozen=True, slots=True)
class TreeReading:
    """The last tree that could be read, and why a newer one cannot be."""

    tree: ProviderTree | None
    error: AgentError | None = None


NOT_READ_YET = Unreachable("NotReady", "Placement has not been read yet", "Try again.")
"""The error of the reading with which an agent starts."""
