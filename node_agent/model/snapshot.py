"""All that is known of the host at one moment, and what the outside systems should hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from node_agent.model.errors import AgentError
from node_agent.model.finding import Finding
from node_agent.model.gpu import Mdev
from node_agent.model.health import HostHealth
from node_agent.model.host import Host
from node_agent.model.lifecycle import Lifecycle
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.provider import TreeReading
from node_agent.model.usage import Usage
from node_agent.model.use import Use

VGPU = "VGPU"


@dataclass(frozen=True, slots=True)
class SeenGpu:
    """What is remembered of a GPU, so that its traits outlast a failed read or a late driver."""

    address: PciAddress
    id: PciId
    traits: frozenset[str]
    passthrough: bool = False
    vgpu: bool = False
    vgpu_missing_since: float | None = None
    vfs: frozenset[PciAddress] = frozenset()
    mdevs: tuple[Mdev, ...] = ()
    """The mdevs that guests hold. They tell what a guest needs once its card has gone."""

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
    """The traits that the provider has in addition to the GPU's own."""


@dataclass(frozen=True, slots=True)
class Offering:
    """The child providers that Nova builds, or that the agent builds where it owns the tree."""

    offers: tuple[Offer, ...] = ()
    why_not: Mapping[PciAddress, str] = field(default_factory=dict)
    unsure: frozenset[PciAddress] = frozenset()
    """The GPUs whose offers cannot be worked out at present. None of their providers is removed."""
    known: bool = True
    """False while nova.conf cannot be understood, which makes every present GPU unsure."""


@dataclass(frozen=True)
class Snapshot:
    """The outcome of one scan. Publishers, features, commands and the API all work from it."""

    host: Host
    gpus: tuple[SeenGpu, ...]
    backend: str | None
    root_traits: frozenset[str]
    offering: Offering
    health: HostHealth = field(default_factory=HostHealth)
    usage: Usage = field(default_factory=Usage)
    findings: tuple[Finding, ...] = ()
    """The findings that are published. The service holds some back until they have persisted."""
    all_findings: tuple[Finding, ...] = field(default=(), compare=False)
    warnings: tuple[str, ...] = ()
    """The warnings about the machine, the features' sources and the state."""
    vacated: frozenset[PciAddress] = frozenset()
    uses: Mapping[PciAddress, Use] = field(default_factory=dict)
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    is_withdrawn: bool = False
    is_booting: bool = False
    """Whether neither libvirt nor Nova has started, so that nobody can take a card."""
    placement: TreeReading | None = field(default=None, compare=False)
    """The provider tree from which the allocations in `usage` come."""

    @property
    def placement_error(self) -> AgentError | None:
        """Why Placement cannot be read now. It is None where Placement is not read at all."""
        return self.placement.error if self.placement else None

    def card_of(self, function: PciAddress) -> SeenGpu | None:
        """Return the GPU that has, or had, a function at this address."""
        return self._by_address.get(function) or self._by_vf.get(function)

    @cached_property
    def _by_address(self) -> dict[PciAddress, SeenGpu]:
        return {gpu.address: gpu for gpu in self.gpus}

    @cached_property
    def _by_vf(self) -> dict[PciAddress, SeenGpu]:
        """Where two cards have had a VF at one address, the first counts."""
        return {vf: gpu for gpu in reversed(self.gpus) for vf in gpu.vfs}
