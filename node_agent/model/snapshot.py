"""What the outside systems should hold for this host."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from node_agent.model.finding import Finding
from node_agent.model.gpu import Mdev
from node_agent.model.health import HostHealth
from node_agent.model.host import Host
from node_agent.model.lifecycle import Lifecycle
from node_agent.model.pci import PciAddress, PciId

VGPU = "VGPU"


@dataclass(frozen=True, slots=True)
class SeenGpu:
    """What is remembered of a GPU, so that its traits outlast a bad moment."""

    address: PciAddress
    id: PciId
    traits: frozenset[str]
    passthrough: bool = False
    vgpu: bool = False
    vgpu_missing_since: float | None = None
    vfs: frozenset[PciAddress] = frozenset()
    mdevs: tuple[Mdev, ...] = ()
    """Those that guests hold. They say what a guest needs once its card has gone."""

    @property
    def functions(self) -> frozenset[PciAddress]:
        return self.vfs | {self.address}


@dataclass(frozen=True, slots=True)
class Offer:
    """One child provider's inventory."""

    gpu: PciAddress
    function: PciAddress
    resource_class: str
    total: int
    mdev_type: str | None = None
    traits: frozenset[str] = frozenset()
    """Beside the GPU's own."""


@dataclass(frozen=True, slots=True)
class Offering:
    """The tree that Nova builds, and that the agent builds where it is the owner."""

    offers: tuple[Offer, ...] = ()
    why_not: Mapping[PciAddress, str] = field(default_factory=dict)
    unsure: frozenset[PciAddress] = frozenset()
    """GPUs that cannot be judged now. None of their providers is removed."""
    known: bool = True
    """False while nova.conf cannot be followed, which makes every GPU that is there unsure."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    host: Host
    gpus: tuple[SeenGpu, ...]
    backend: str | None
    root_traits: frozenset[str]
    offering: Offering
    health: HostHealth = field(default_factory=HostHealth)
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
    """About the agent itself; those about the machine are in `host`."""
    unsaved: bool = False
    """The state could not be brought up to date with this look."""
    vacated: frozenset[PciAddress] = frozenset()
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    mobility: Mapping[str, Any] = field(default_factory=dict)
    served: Mapping[PciAddress, str] = field(default_factory=dict)
    """The device plugin that offers each GPU to the kubelet."""

    def card_of(self, function: PciAddress) -> SeenGpu | None:
        """The GPU that has, or had, a function at this address."""
        itself = (gpu for gpu in self.gpus if gpu.address == function)
        return next(itself, None) or next((gpu for gpu in self.gpus if function in gpu.vfs), None)
