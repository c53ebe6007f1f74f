"""The host as libvirt reports it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.pci import PciAddress, PciId

QEMU = "qemu"
CLOUD_HYPERVISOR = "ch"


@dataclass(frozen=True, slots=True)
class Tenant:
    """Whose a guest is, by Nova's metadata. Only the project's id is ever published."""

    server: str | None = None
    flavor: str | None = None
    project: str | None = None
    project_id: str | None = None


@dataclass(frozen=True, slots=True)
class Guest:
    """A libvirt domain and its host devices."""

    id: str
    name: str
    running: bool
    pci_devices: frozenset[PciAddress] = frozenset()
    mdevs: frozenset[str] = frozenset()
    ports: frozenset[PciAddress] = frozenset()
    """The PCI devices that are network ports, which Nova replugs when the guest migrates."""
    vcpus: int = 0
    memory_mib: int = 0
    tenant: Tenant = field(default_factory=Tenant, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.id})"


@dataclass(frozen=True, slots=True)
class GuestActivity:
    """What a domain is doing at this moment."""

    id: str
    is_running: bool
    """A domain that is paused, as while it starts or arrives, is not running."""
    has_job: bool
    """Whether it is being migrated or saved, or a disk of it is being copied."""
    defined_at: float | None
    """When Nova last defined it. It is None for a domain that is not Nova's."""


@dataclass(frozen=True, slots=True)
class NumaCell:
    """A NUMA cell from libvirt's capabilities."""

    id: int
    cpus: int
    memory_mib: int | None


@dataclass(frozen=True, slots=True)
class DomainCapabilities:
    """What libvirt says that a guest on this host can have."""

    arch: str | None
    hypervisor_type: str | None
    devices: tuple[str, ...] = ()
    cpu_modes: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class PciNodeDevice:
    """A PCI function as libvirt lists it, and so as Nova sees it."""

    address: PciAddress
    id: PciId
    pci_class: int | None = None
    driver: str | None = None
    numa_node: int | None = None
    iommu_group: int | None = None
    mdev_available: Mapping[str, int | None] = field(default_factory=dict)
    physfn: PciAddress | None = None


@dataclass(frozen=True, slots=True)
class MdevNodeDevice:
    """An mdev that runs, or that is only defined and so is absent from sysfs."""

    uuid: str
    type: str | None
    parent: PciAddress | None


@dataclass(frozen=True, slots=True)
class LibvirtView:
    """Everything that was read from libvirt at one time."""

    backend: str
    domain_capabilities: DomainCapabilities
    hostname: str | None = None
    version: str | None = None
    hypervisor_version: str | None = None
    cells: tuple[NumaCell, ...] = ()
    guests: tuple[Guest, ...] = ()
    pci_devices: tuple[PciNodeDevice, ...] | None = None
    """The functions that could be GPUs or their VFs. None when libvirt lists no node devices."""
    mdevs: tuple[MdevNodeDevice, ...] = ()
    warnings: tuple[str, ...] = ()


class LibvirtStatus(enum.Enum):
    """The state of the connection to libvirt. Each value is a condition's reason code."""

    OFF = "LibvirtOff"
    CONNECTED = "LibvirtConnected"
    NOT_INSTALLED = "LibvirtBindingsMissing"
    UNREACHABLE = "LibvirtUnreachable"
    NOT_STARTED = "LibvirtNotStarted"


@dataclass(frozen=True, slots=True)
class LibvirtReading:
    """The state of the connection to libvirt, and what was last read over it."""

    status: LibvirtStatus = LibvirtStatus.OFF
    view: LibvirtView | None = None
    """The last good view, which is current only while the status is CONNECTED."""
    problem: str | None = None
    absent: bool = False
    """Whether the configuration says that the host has no libvirt, and so no guests."""
    lacks_guests: bool = False
    """Whether, at boot, a guest or a build that held a GPU in the last run is not found."""

    @property
    def is_current(self) -> bool:
        return self.status is LibvirtStatus.CONNECTED


def backend_of_uri(uri: str | None) -> str | None:
    """Return the backend that a libvirt URI names, for when libvirt cannot be asked."""
    driver = (uri or "").partition(":")[0].partition("+")[0]
    return driver if driver in (QEMU, CLOUD_HYPERVISOR) else None
