"""The verdict on each GPU, and on its fence."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress, PciId

BY_FAULT, BY_COMMAND, BY_ANNOTATION = "fault", "command", "annotation"
RESERVED, TRAIT, KUBELET = "reserved", "trait", "kubelet"


@dataclass(frozen=True, slots=True)
class HealthRules:
    grace: float = 10
    hold_down: float = 300
    enforce: bool = True
    max_fenced: int | None = None
    max_fenced_percent: int = 50
    max_temperature: int = 85
    max_single_bit_errors: int = 0
    max_double_bit_errors: int = 0
    ignored_xids: frozenset[int] = frozenset()
    unhealthy_xids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Fence:
    sources: tuple[str, ...]
    reason: str
    since: float
    until: str
    lifts_at: float | None = None
    withheld: str | None = None
    """Why a fence that faults call for is not made."""
    by_kubelet: bool = False
    """The GPU is a device plugin's, and not Placement's."""


@dataclass(frozen=True, slots=True)
class GpuHealth:
    address: PciAddress
    id: PciId
    vendor: str
    model: str
    numa_node: int | None
    present: bool
    health: Health
    reason: str | None = None
    message: str | None = None
    fence: Fence | None = None

    @property
    def is_fenced(self) -> bool:
        return bool(self.fence and not self.fence.withheld)


@dataclass(frozen=True, slots=True)
class HostHealth:
    gpus: Mapping[PciAddress, GpuHealth] = field(default_factory=dict)
    """By address, in order, with those that have vanished."""
    silent: frozenset[PciAddress] = frozenset()
    """Those that are gone or do not answer, for however short a time."""
    notes: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    """The faults of devices that have no PCI address."""
    next_change_at: float | None = field(default=None, compare=False)
    """When time alone will change a verdict."""

    @property
    def fenced(self) -> frozenset[PciAddress]:
        return frozenset(address for address, gpu in self.gpus.items() if gpu.is_fenced)


@dataclass(frozen=True, slots=True)
class Effect:
    """What a fence has come to in Placement."""

    effective: bool
    depends_on: str
    """What must hold for it to work, or why it does not."""
    method: str | None = None


@dataclass(frozen=True, slots=True)
class Effects:
    fences: Mapping[PciAddress, Effect] = field(default_factory=dict)
    still_reserved: frozenset[PciAddress] = frozenset()
    """GPUs without a fence, of which a reservation leaves nothing on offer."""
