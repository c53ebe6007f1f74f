"""NVSwitch partitions: the board's table, and the agent's record of who has which."""

import bisect
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from node_agent.model.pci import PciAddress, PciId

MAX_PARTITIONS = 64
GPUS_ON_A_BOARD = 8
DURATION_BUCKETS = (0.05, 0.25, 1.0, 2.5, 5.0, 10.0, 30.0, float("inf"))
GUEST, POD = "guest", "pod"


class PartitionState(enum.StrEnum):
    AVAILABLE = "Available"
    ACTIVATING = "Activating"
    ACTIVE = "Active"
    ALLOCATED = "Allocated"
    DEACTIVATING = "Deactivating"
    FAILED = "Failed"


class Strategy(enum.StrEnum):
    FIRST_FIT = "first_fit"
    BEST_FIT = "best_fit"
    TOPOLOGY_AWARE = "topology_aware"
    LOAD_BALANCED = "load_balanced"


Table = Mapping[int, frozenset[int]]
"""Each partition's module ids. Partitions overlap, and need not nest."""


@dataclass(frozen=True, slots=True)
class Listing:
    """What Fabric Manager says at one moment."""

    table: Table
    active: frozenset[int] = frozenset()
    bus_ids: Mapping[PciAddress, int] = field(default_factory=dict)
    """Module ids. Only boards before the H100 have them here."""
    short_of_links: frozenset[int] = frozenset()
    """Partitions."""
    failed_gpus: frozenset[PciAddress] = frozenset()
    failed_switches: bool = False
    note: str | None = None
    """Why the failed devices are unknown."""


@dataclass(frozen=True, slots=True)
class ModuleFile:
    path: str
    modules: Mapping[PciAddress, int] = field(default_factory=dict)
    ids: Mapping[PciAddress, PciId] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Board:
    """The table, and where its modules are on the PCI bus. It may span two baseboards."""

    table: Table = field(default_factory=dict)
    modules: Mapping[PciAddress, int] = field(default_factory=dict)
    model: PciId | None = None

    def gpus(self, modules: Iterable[int]) -> list[PciAddress]:
        """Without those whose address is unknown."""
        wanted = set(modules)
        return sorted(address for address, module in self.modules.items() if module in wanted)

    def modules_of(self, gpus: Iterable[PciAddress]) -> frozenset[int]:
        return frozenset(self.modules[gpu] for gpu in gpus if gpu in self.modules)

    def modules_in(self, partitions: Iterable[int]) -> frozenset[int]:
        return frozenset[int]().union(*(self.table[number] for number in partitions))

    def partition_of(self, gpus: Iterable[PciAddress]) -> int | None:
        """The one that has exactly those of these GPUs that are on the board."""
        modules = self.modules_of(gpus)
        return next((number for number, each in self.table.items() if each == modules), None)

    @property
    def unplaced(self) -> frozenset[int]:
        return self.modules_in(self.table).difference(self.modules.values())

    @property
    def sizes(self) -> list[int]:
        return sorted(set(map(len, self.table.values())))


@dataclass(frozen=True, slots=True)
class PartitionHolder:
    kind: str
    id: str
    """Empty for a pod that the kubelet has not yet named."""
    name: str
    kubelet: str | None = None
    """The run of the kubelet that last vouched for a pod."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}" if self.id else "a pod that is starting"


@dataclass(frozen=True, slots=True)
class Claim:
    """A partition that is anything but Available."""

    state: PartitionState
    modules: frozenset[int]
    since: float
    holder: PartitionHolder | None = None
    own: bool | None = True
    """The agent never ends another's by itself. None while a lost ledger leaves that open."""
    closing: bool = False
    """It is on its way out. Tells what a Failed one has failed at."""
    failures: int = 0
    problem: str | None = None
    left_by: str | None = None
    """The kind of its last holder. One that has had none is promised to whoever activated it."""

    @property
    def blocks(self) -> bool:
        """Only one that never came up, and that nobody waits for, leaves its GPUs to others."""
        return self.state is not PartitionState.FAILED or self.closing or self.holder is not None


@dataclass(slots=True)
class Ledger:
    boot: str | None = None
    listed: bool = False
    """It has been compared with Fabric Manager's listing, so it is known to lack nothing."""
    claims: dict[int, Claim] = field(default_factory=dict)
    unserved: frozenset[int] = frozenset()
    """Modules that were in use without an active partition, and so belong in no active list."""
    operations: dict[str, int] = field(default_factory=dict)
    """Counts by "operation size status". Hooks and commands run outside the service."""
    durations: dict[int, list[float]] = field(default_factory=dict)
    """By size: how many activations fell into each of DURATION_BUCKETS, then their sum."""

    def count(self, operation: str, size: int, status: str) -> None:
        key = f"{operation} {size} {status}"
        self.operations[key] = self.operations.get(key, 0) + 1

    def time(self, size: int, seconds: float) -> None:
        tally = self.durations.setdefault(size, [0] * (len(DURATION_BUCKETS) + 1))
        tally[bisect.bisect_left(DURATION_BUCKETS, seconds)] += 1
        tally[-1] += seconds


@dataclass(frozen=True, slots=True)
class FabricView:
    """The fabric as the last turn at it left it."""

    board: Board
    claims: Mapping[int, Claim]
    listing: Listing | None
    problem: tuple[str, str] | None = None
    """A reason and a message, while nothing can be activated."""
    notes: tuple[str, ...] = ()
    opened: frozenset[PciAddress] = frozenset()

    def is_open(self, partition: int) -> bool:
        """Whether some process has one of its GPUs open."""
        return bool(self.board.modules_of(self.opened) & self.board.table[partition])
