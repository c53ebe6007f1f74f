"""NVSwitch partitions: the board's table, and the agent's record of who holds each."""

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
    """The states of a partition. An Active one has no holder, and an Allocated one has."""

    AVAILABLE = "Available"
    ACTIVATING = "Activating"
    ACTIVE = "Active"
    ALLOCATED = "Allocated"
    DEACTIVATING = "Deactivating"
    FAILED = "Failed"


class FabricReason(enum.StrEnum):
    """The reason codes on which the fabric's own code acts."""

    UNREACHABLE = "FabricManagerUnreachable"
    TIMEOUT = "FabricManagerTimeout"
    MISCONFIGURED = "FabricManagerMisconfigured"
    LIBRARY_MISSING = "FmpmLibraryMissing"
    FMPM_MISSING = "FmpmMissing"
    GARBLED = "FmpmGarbled"
    PARTITION_SHARED = "PartitionShared"


class Strategy(enum.StrEnum):
    """A rule for choosing among the free partitions of a size."""

    FIRST_FIT = "first_fit"
    BEST_FIT = "best_fit"
    TOPOLOGY_AWARE = "topology_aware"
    LOAD_BALANCED = "load_balanced"


Table = Mapping[int, frozenset[int]]
"""Each partition's module ids. Partitions overlap, and need not nest."""


@dataclass(frozen=True, slots=True)
class Listing:
    """The partitions as Fabric Manager reports them at one moment."""

    table: Table
    active: frozenset[int] = frozenset()
    bus_ids: Mapping[PciAddress, int] = field(default_factory=dict)
    """The module id at each PCI address. Only boards before the H100 report these."""
    short_of_links: frozenset[int] = frozenset()
    """The partitions in which a GPU has fewer NVLinks than it should."""
    failed_gpus: frozenset[PciAddress] = frozenset()
    failed_switches: bool = False
    note: str | None = None
    """Why the failed devices could not be read, if so."""


@dataclass(frozen=True, slots=True)
class ModuleFile:
    """The module ids from one source, or the reason that it could not be read."""

    path: str
    modules: Mapping[PciAddress, int] = field(default_factory=dict)
    ids: Mapping[PciAddress, PciId] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Board:
    """The partition table and each module's PCI address. It may span two baseboards."""

    table: Table = field(default_factory=dict)
    modules: Mapping[PciAddress, int] = field(default_factory=dict)
    model: PciId | None = None

    def gpus(self, modules: Iterable[int]) -> list[PciAddress]:
        """Return the modules' addresses in order, leaving out those that are unknown."""
        wanted = set(modules)
        return sorted(address for address, module in self.modules.items() if module in wanted)

    def modules_of(self, gpus: Iterable[PciAddress]) -> frozenset[int]:
        return frozenset(self.modules[gpu] for gpu in gpus if gpu in self.modules)

    def modules_in(self, partitions: Iterable[int]) -> frozenset[int]:
        return frozenset[int]().union(*(self.table[number] for number in partitions))

    def partition_of(self, gpus: Iterable[PciAddress]) -> int | None:
        """Return the partition of exactly these GPUs. Any that are off the board are ignored."""
        modules = self.modules_of(gpus)
        return next((number for number, each in self.table.items() if each == modules), None)

    @property
    def unplaced(self) -> frozenset[int]:
        """The modules whose PCI address is unknown."""
        return self.modules_in(self.table).difference(self.modules.values())

    @property
    def sizes(self) -> list[int]:
        return sorted(set(map(len, self.table.values())))


@dataclass(frozen=True, slots=True)
class PartitionHolder:
    """The guest or pod that holds a partition."""

    kind: str
    id: str
    """This is empty for a pod that the kubelet has not listed yet."""
    name: str
    kubelet: str | None = None
    """For a pod, the run of the kubelet that last listed it."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}" if self.id else "a pod that is starting"


@dataclass(frozen=True, slots=True)
class Claim:
    """The agent's record of a partition in any state but Available."""

    state: PartitionState
    modules: frozenset[int]
    since: float
    holder: PartitionHolder | None = None
    own: bool | None = True
    """Whether the agent activated it, or None if a lost ledger leaves that unknown.

    The agent never deactivates someone else's partition unasked.
    """
    closing: bool = False
    """Whether it is to be deactivated. For a Failed one, this tells which operation failed."""
    failures: int = 0
    problem: str | None = None
    left_by: str | None = None
    """The kind of its last holder. If it has had none, it is kept for whoever activated it."""

    @property
    def blocks(self) -> bool:
        """Whether it keeps its GPUs from others. All do but a failed activation with no holder."""
        return self.state is not PartitionState.FAILED or self.closing or self.holder is not None


@dataclass(slots=True)
class Ledger:
    """The stored claims and operation counts of one boot."""

    boot: str | None = None
    listed: bool = False
    """Whether it has been compared with Fabric Manager's listing, and so is complete."""
    claims: dict[int, Claim] = field(default_factory=dict)
    unserved: frozenset[int] = frozenset()
    """The modules that were in use without an active partition, and so belong in no active list."""
    operations: dict[str, int] = field(default_factory=dict)
    """Counts by "operation size status". They are stored since hooks run outside the service."""
    durations: dict[int, list[float]] = field(default_factory=dict)
    """For each size, the activations in each of DURATION_BUCKETS, and then their total seconds."""

    def count(self, operation: str, size: int, status: str) -> None:
        key = f"{operation} {size} {status}"
        self.operations[key] = self.operations.get(key, 0) + 1

    def time(self, size: int, seconds: float) -> None:
        tally = self.durations.setdefault(size, [0] * (len(DURATION_BUCKETS) + 1))
        tally[bisect.bisect_left(DURATION_BUCKETS, seconds)] += 1
        tally[-1] += seconds


@dataclass(frozen=True, slots=True)
class FabricView:
    """The state of the fabric at the end of the last session."""

    board: Board
    claims: Mapping[int, Claim]
    listing: Listing | None
    problem: tuple[str, str] | None = None
    """The reason code and the message of a failure that prevents every activation."""
    notes: tuple[str, ...] = ()
    opened: frozenset[PciAddress] = frozenset()

    def is_open(self, partition: int) -> bool:
        """Whether some process has one of its GPUs open."""
        return bool(self.board.modules_of(self.opened) & self.board.table[partition])
