"""Placement's resource providers, and the agent's record of what it did to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from node_agent.model.errors import AgentError, Unreachable


@dataclass(frozen=True, slots=True)
class Inventory:
    """A provider's inventory of one resource class."""

    total: int
    max_unit: int
    reserved: int = 0
    min_unit: int = 1
    step_size: int = 1
    allocation_ratio: float = 1.0


@dataclass(frozen=True, slots=True)
class Provider:
    """A resource provider with its traits and inventories."""

    uuid: str
    name: str
    parent_uuid: str | None = None
    generation: int = 0
    traits: frozenset[str] = frozenset()
    inventories: Mapping[str, Inventory] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Consumer:
    """The holder of allocations. Its generation is None while it has none."""

    uuid: str
    generation: int | None
    amounts: Mapping[str, Mapping[str, int]]
    """What it has of each resource class, by provider UUID."""


@dataclass(slots=True)
class TreeLedger:
    """The record of what the agent has changed in one provider tree, by provider UUID."""

    root_name: str
    traits: dict[str, set[str]] = field(default_factory=dict)
    reserved_before: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each provider that the agent has reserved, the earlier `reserved` of each class."""
    reserved_to: dict[str, dict[str, set[int]]] = field(default_factory=dict)
    """The `reserved` that it has set there: two values while it changes it, and by default all."""
    allocated: set[str] = field(default_factory=set)
    """The providers on which the agent's own allocation takes what is free."""
    classes: dict[str, set[str]] = field(default_factory=dict)
    found_for: str | None = None
    """The configured name under which this root was last found. Its own name may differ."""
    reopening: dict[str, int] = field(default_factory=dict)
    """The generation that each provider had when the agent began to release its reservation."""

    def duplicate(self) -> "TreeLedger":
        """Return a copy that may be changed."""
        return replace(
            self,
            traits={uuid: set(names) for uuid, names in self.traits.items()},
            reserved_before={uuid: dict(each) for uuid, each in self.reserved_before.items()},
            reserved_to={
                uuid: {name: set(levels) for name, levels in each.items()}
                for uuid, each in self.reserved_to.items()
            },
            allocated=set(self.allocated),
            classes={uuid: set(names) for uuid, names in self.classes.items()},
            reopening=dict(self.reopening),
        )


@dataclass(frozen=True, slots=True)
class ProviderTree:
    """This host's providers and their allocations, as they were read."""

    name: str
    """The name under which the root was looked up."""
    root: Provider | None = None
    children: tuple[Provider, ...] = ()
    allocations: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The amount that each consumer has, by provider UUID."""
    root_usage: Mapping[str, int] | None = None
    """What is allocated of each of the root's classes, such as VCPU, if that has been read."""
    unused_at: Mapping[str, int] = field(default_factory=dict, compare=False)
    """The generation at which a provider was seen without allocations. A new one raises it."""


@dataclass(frozen=True, slots=True)
class Listing:
    """A tree's providers, without their traits and inventories."""

    providers: tuple[Provider, ...]
    modified: str | None
    """When the latest of them was created or changed, as Placement's Last-Modified has it."""


@dataclass(frozen=True, slots=True)
class TreeCopy:
    """What the service last knew of Placement, so that one listing confirms it after a restart."""

    providers: tuple[Provider, ...] = ()
    modified: str | None = None
    allocations: Mapping[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)
    """Each consumer's amounts by provider UUID, for the providers for which they were read."""
    traits: frozenset[str] = frozenset()
    classes: frozenset[str] = frozenset()
    standard_traits: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class TreeReading:
    """The last tree that could be read, and why a newer one cannot be."""

    tree: ProviderTree | None
    error: AgentError | None = None


NOT_READ_YET = Unreachable("NotReady", "Placement has not been read yet", "Try again.")
"""The error that stands until an agent has first read Placement."""


def without_generations(reading: TreeReading | None) -> object:
    """Return the part of a reading that decides who has a card, and who could get one."""
    tree = reading.tree if reading else None
    if tree is None:
        return reading and str(reading.error), {}, None, {}
    in_use = {uuid: each for uuid, each in tree.allocations.items() if each}
    children = {each.name: (each.traits, each.inventories) for each in tree.children}
    root = tree.root and (tree.root.traits, tree.root.inventories, tree.root_usage)
    return reading and str(reading.error), in_use, root, children
