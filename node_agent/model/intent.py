"""What the outside systems should hold for this host."""

from dataclasses import dataclass

from node_agent.model.host import Host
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


@dataclass(frozen=True, slots=True)
class Intent:
    host: Host
    gpus: tuple[SeenGpu, ...]
    backend: str | None
    root_traits: frozenset[str]
    offers: tuple[Offer, ...] = ()
    """The tree to build where the agent owns it."""
    unsure: frozenset[PciAddress] = frozenset()
    """GPUs that cannot be judged now. None of their providers is removed."""
    not_offered: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """About the agent itself; those about the machine are in `host`."""
