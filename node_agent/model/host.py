"""Everything that was read from the machine in one look."""

from dataclasses import dataclass, field

from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.virt import LibvirtReading


@dataclass(frozen=True, slots=True)
class NumaNode:
    id: int
    cpus: str | None


@dataclass(frozen=True, slots=True)
class Hardware:
    gpus: tuple[Gpu, ...] = ()
    numa_nodes: tuple[NumaNode, ...] = ()
    kernel: str | None = None
    unidentified: frozenset[PciAddress] = frozenset()
    """Functions that are there, but whose class or ids could not be read."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Host:
    hardware: Hardware
    libvirt: LibvirtReading = field(default_factory=LibvirtReading)
    sysfs_problem: str | None = None
    """Why sysfs cannot be read now. `hardware` is then the last good value."""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.hardware.gpus

    @property
    def warnings(self) -> tuple[str, ...]:
        view = self.libvirt.view
        problems = filter(None, (self.sysfs_problem, self.libvirt.problem))
        return (*problems, *self.hardware.warnings, *(view.warnings if view else ()))
