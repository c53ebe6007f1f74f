"""Evidence about the GPUs' health, as it was read. None of it is a verdict yet."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.pci import PciAddress

CORRECTABLE, NONFATAL, FATAL = "correctable", "nonfatal", "fatal"


@dataclass(frozen=True, slots=True)
class Vitals:
    """The health data that sysfs shows for a card, whichever driver or guest has it."""

    answers: bool | None = None
    """Whether its config space answers. None when that cannot be told without waking the card."""
    serial: str | None = None
    link_width: int | None = None
    """The width of the link to its slot."""
    errors: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """AER totals, by where they are counted and their severity."""
    is_open: bool = False
    """Whether some process has the card open through VFIO."""
    is_asleep: bool = field(default=False, compare=False)
    has_switch: bool = False
    """Whether the card carries a PCIe switch of its own, between the GPU and the slot."""


class Logged(enum.Enum):
    """The kinds of kernel message that bear on a GPU's health."""

    XID = enum.auto()
    FATAL_SXID = enum.auto()
    FATAL_PCIE_ERROR = enum.auto()
    CONTAINMENT = enum.auto()
    DRIVER_GAVE_UP = enum.auto()
    UNCORRECTABLE_ERROR = enum.auto()
    TOO_MANY_BAD_PAGES = enum.auto()
    RESET_FAILED = enum.auto()
    RESET_SUCCEEDED = enum.auto()
    DRIVER_LOADED = enum.auto()
    PROBE_FAILED = enum.auto()
    BAR_UNASSIGNED = enum.auto()
    INACCESSIBLE = enum.auto()
    UNBIND_STUCK = enum.auto()
    UNBIND_ENDED = enum.auto()
    NO_ROOM_FOR_VFS = enum.auto()
    NO_INTERRUPT_REMAPPING = enum.auto()


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One parsed kernel message."""

    kind: Logged
    device: PciAddress | None = None
    xid: int = 0
    """The number of an Xid or an SXid."""
    is_fatal: bool = False
    """Whether the driver calls an NVLink error fatal."""
    action: int | None = None
    """The recovery action that Xid 154 announces."""
    position: int | None = None
    """Its sequence number, or its line in a saved log. The syslog call gives neither."""
    microseconds: int | None = None
    """When it was written, counted from the boot."""
    age: float = 0.0
    """The age in seconds of an entry that was written before the log was opened."""
    line: str = field(default="", compare=False)
    """The start of the line as it was read."""


@dataclass(frozen=True, slots=True)
class LogReading:
    """The entries of the kernel log, and why it cannot be read if it cannot."""

    entries: tuple[LogEntry, ...] = ()
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class DcgmValues:
    """What dcgm-exporter reports for one GPU. None means that it gave no value."""

    double_bit_errors: int | None = None
    single_bit_errors: int | None = None
    remap_failures: int | None = None
    temperature: int | None = None
    licensed: bool | None = None
    """Only a vGPU has a licence."""


@dataclass(frozen=True, slots=True)
class DcgmReading:
    """The result of one scrape of dcgm-exporter."""

    gpus: Mapping[PciAddress, DcgmValues] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Signals:
    """The health evidence from outside sysfs. A source that is switched off is None."""

    boot: str | None = None
    log: LogReading | None = None
    dcgm: DcgmReading | None = None

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(each.problem for each in (self.log, self.dcgm) if each and each.problem)
