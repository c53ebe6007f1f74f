"""Everything that one scan reads from the machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from node_agent.model.gpu import Gpu, Mdev, Nameplate
from node_agent.model.nova import NovaReading
from node_agent.model.pci import PciAddress, PciFunction
from node_agent.model.signals import Signals
from node_agent.model.topology import SavedLinks
from node_agent.model.usage import Holder
from node_agent.model.vendor import VendorReading
from node_agent.model.virt import LibvirtReading

T = TypeVar("T")

_UNKNOWN = Nameplate()


@dataclass(frozen=True, slots=True)
class NumaNode:
    """A NUMA node and its CPU list, from sysfs."""

    id: int
    cpus: str | None


@dataclass(frozen=True, slots=True)
class Hardware:
    """The host's hardware, as sysfs and /dev show it."""

    gpus: tuple[Gpu, ...] = ()
    numa_nodes: tuple[NumaNode, ...] = ()
    kernel: str | None = None
    addresses: frozenset[PciAddress] = frozenset()
    """The addresses of all PCI functions."""
    mdev_parents: frozenset[PciAddress] = frozenset()
    """The addresses of all mdev parents, whether or not they are GPUs."""
    vfio_nodes: frozenset[str] = frozenset()
    """Paths under /dev/vfio."""
    unidentified: frozenset[PciAddress] = frozenset()
    """Functions that are there, but whose class or ids could not be read."""
    framebuffers: Mapping[PciAddress, str] = field(default_factory=dict)
    """The firmware's framebuffer, by the name under which it takes part of a card's memory."""
    function_warnings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """What was wrong in reading a PCI function, by the name of its folder."""
    other_warnings: tuple[str, ...] = ()
    has_vgpu_manager: bool = False
    """Whether the module of NVIDIA's vGPU manager is loaded."""

    @property
    def possible_gpus(self) -> frozenset[PciAddress]:
        """The addresses of the GPUs, and of the unidentified functions, which may be GPUs."""
        return self.unidentified.union(gpu.address for gpu in self.gpus)

    @property
    def warnings(self) -> tuple[str, ...]:
        by_function = sorted(self.function_warnings.items())
        of_functions = (warning for _, warnings in by_function for warning in warnings)
        return tuple(dict.fromkeys((*of_functions, *self.other_warnings)))


@dataclass(frozen=True, slots=True)
class Host:
    """The readings of all the sources on the machine."""

    hardware: Hardware
    libvirt: LibvirtReading = field(default_factory=LibvirtReading)
    nova: NovaReading = field(default_factory=NovaReading)
    functions: tuple[PciFunction, ...] = ()
    """The PCI functions. They are read only if Nova has a device_spec or an alias to match."""
    defined_mdevs: tuple[Mdev, ...] = ()
    open_by: Mapping[PciAddress, tuple[Holder, ...]] = field(default_factory=dict)
    """The processes that have a card open which libvirt would have to take from nvidia."""
    nameplates: Mapping[PciAddress, Nameplate] = field(default_factory=dict)
    vendor: VendorReading = field(default_factory=VendorReading)
    saved_links: SavedLinks | None = None
    readings: tuple[object, ...] = ()
    """What the features' sources have read. `reading` finds one by its type."""
    sysfs_problem: str | None = None
    """Why sysfs cannot be read now. `hardware` is then the last good value."""
    lacks_interrupt_remapping: bool = False
    """Whether VFIO has refused a device for that, and has not been told to do without since."""
    no_room_for_vfs: frozenset[PciAddress] = frozenset()
    """The cards whose VFs the kernel could not turn on, for want of addresses."""
    signals: Signals = field(default_factory=Signals, compare=False)
    """Comparisons skip these, like a GPU's vitals: they matter only if they change a verdict."""

    def reading(self, kind: type[T]) -> T | None:
        return next((each for each in self.readings if isinstance(each, kind)), None)

    def gpu(self, address: PciAddress) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.address == address), None)

    def nameplate(self, card: PciAddress) -> Nameplate:
        return self.nameplates.get(card) or _UNKNOWN

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.hardware.gpus

    @property
    def warnings(self) -> tuple[str, ...]:
        view = self.libvirt.view
        problems = filter(None, (self.sysfs_problem, self.libvirt.problem))
        return (*problems, *self.hardware.warnings, *(view.warnings if view else ()))
