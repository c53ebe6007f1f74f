"""What the device plugins offer the kubelet, and what a container is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.pci import PciAddress
from node_agent.model.usage import Owner

VFIO, TOPOLOGY, FABRIC = "vfio", "topology", "fabric"
OWNERS = {
    VFIO: Owner("the vfio plugin", "leave it out of [kubelet] vfio_gpus"),
    TOPOLOGY: Owner("the topology plugin", "leave it out of [kubelet] topology_gpus"),
    FABRIC: Owner("the fabric plugin"),
}
TOPOLOGY_RESOURCE = "nvidia.com/gpu-topo"
"""Also the name of the node's and the pods' annotation."""


@dataclass(frozen=True, slots=True)
class KubeletRules:
    plugins: frozenset[str] = frozenset()
    prefix: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    """Whole resource names, in place of those that are made with the prefix."""
    gpus: Mapping[str, frozenset[PciAddress]] = field(default_factory=dict)
    """For the plugins that are limited to some."""
    per_gpu: bool = False


@dataclass(frozen=True, slots=True)
class Unit:
    """One device, as the kubelet counts them."""

    id: str
    cards: tuple[PciAddress, ...]
    numa_nodes: tuple[int, ...]
    problem: str | None = None
    """Why it is Unhealthy."""
    nodes: tuple[str, ...] = ()
    """Paths under /dev."""
    addresses: tuple[str, ...] = ()
    """What KubeVirt is told: PCI addresses, or an mdev's UUID."""
    is_mdev: bool = False
    selector: str = ""
    """How KubeVirt's configuration names its kind."""
    partition: int | None = None
    blocked_by_fabric: bool = False
    """Its problem is only the fabric's, which has its own reports."""


@dataclass(frozen=True, slots=True)
class Resource:
    name: str
    plugin: str
    units: Mapping[str, Unit]


@dataclass(frozen=True, slots=True)
class ContainerAllocation:
    environment: Mapping[str, str]
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, order=True, slots=True)
class PodDevices:
    """What one container has of one resource."""

    namespace: str
    name: str
    container: str
    resource: str
    ids: tuple[str, ...]

    @property
    def pod(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class PodReading:
    devices: tuple[PodDevices, ...] = ()
    """The last good answer."""
    kubelet: str | None = None
    """Tells one run of the kubelet from the next. A new one lists no pods until it has synced."""
    problem: str | None = None
