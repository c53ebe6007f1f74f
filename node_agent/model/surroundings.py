"""The facts that only a change of a card depends on. They cost too much to read in every scan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.errors import AgentError
from node_agent.model.pci import PciAddress
from node_agent.model.provider import TreeLedger
from node_agent.model.usage import Holder


@dataclass(frozen=True, slots=True)
class Partition:
    """An NVSwitch partition that is not available, and so may join its GPUs by NVLink."""

    number: int
    state: str


@dataclass(frozen=True, slots=True)
class Links:
    """Which cards are in partitions."""

    partitions: Mapping[PciAddress, Partition] = field(default_factory=dict)
    unknown: Mapping[PciAddress, AgentError] = field(default_factory=dict)
    """The cards that may be in one, each with the reason that this cannot be told."""


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What is going on around the cards that are to be changed, beyond what the snapshot has."""

    busy: frozenset[PciAddress] = frozenset()
    """The cards on which someone else's task is running."""
    processes: Mapping[PciAddress, tuple[Holder, ...]] = field(default_factory=dict)
    """The processes that have each card open."""
    links: Links = field(default_factory=Links)
    nova_is_stopped: bool = False
    """Whether the host's processes can be seen, and nova-compute is not among them."""
    builds_tree: bool = False
    ledgers: Mapping[str, TreeLedger] = field(default_factory=dict)
    """The agent's own work in Placement, by the root provider's UUID."""
    has_root_id: bool = False
    """Whether the Hypervisor names a root provider."""
    operator_is_onboarding: bool = False
    is_forced: bool = False
    """Whether a person vouches that no guest will be scheduled here."""
