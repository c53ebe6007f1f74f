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
"""The topology plugin's resource, and the name of the node's and the pods' annotation."""


@dataclass(frozen=True, slots=True)
class KubeletRules:
    """The [kubelet] options that decide what the plugins offer."""

    plugins: frozenset[str] = frozenset()
    prefix: str = ""
    names: Mapping[str, str] = field(default_factory=dict)
    """Full resource names that override those made with the prefix."""
    gpus: Mapping[str, frozenset[PciAddress]] = field(default_factory=dict)
    """The cards of each plugin that is limited to a list."""
    per_gpu: bool = False


@dataclass(frozen=True, slots=True)
class Unit:
    """One device, as the kubelet counts them."""

    id: str
    cards: tuple[PciAddress, ...]
    numa_nodes: tuple[int, ...]
    problem: str | None = None
    """Why it is Unhealthy, or None if it is Healthy."""
    nodes: tuple[str, ...] = ()
    """Its device nodes under /dev."""
    addresses: tuple[str, ...] = ()
    """The PCI addresses, or the mdev's UUID, that KubeVirt is given."""
    is_mdev: bool = False
    selector: str = ""
    """The name of its kind in KubeVirt's configuration."""
    partition: int | None = None
    blocked_by_fabric: bool = False
    """Whether its only problem is its partition's state, which the fabric reports itself."""


@dataclass(frozen=True, slots=True)
class Resource:
    """One Kubernetes extended resource, and its units by id."""

    name: str
    plugin: str
    units: Mapping[str, Unit]


@dataclass(frozen=True, slots=True)
class ContainerAllocation:
    """The environment variables and device nodes that one container is given."""

    environment: Mapping[str, str]
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, order=True, slots=True)
class PodDevices:
    """The devices of one resource that one container has."""

    namespace: str
    """It is empty for a pod that is known only from the checkpoint, whose `name` is its UID."""
    name: str
    container: str
    resource: str
    ids: tuple[str, ...]

    @property
    def pod(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


@dataclass(frozen=True, slots=True)
class PodReading:
    """The kubelet's list of the devices that pods have."""

    devices: tuple[PodDevices, ...] = ()
    """The last good answer, which is kept while there is a `problem`."""
    kubelet: str | None = None
    """Tells one run of the kubelet from the next. A new one lists no pods until it has synced."""
    problem: str | None = None
