"""A physical GPU, with its virtual functions and vGPUs."""

import enum
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from node_agent.model.pci import GroupMember, IommuGroup, PciAddress, PciFunction, PciId
from node_agent.model.signals import Vitals


class Health(enum.StrEnum):
    """The health of a GPU, as it is published."""

    HEALTHY = "Healthy"
    DEGRADED = "Degraded"
    UNHEALTHY = "Unhealthy"
    UNKNOWN = "Unknown"


@dataclass(frozen=True, slots=True)
class MdevType:
    """A type of mediated device that a card supports."""

    name: str
    description: str | None = None
    max_instances: int | None = None
    """The limit for the whole card. Only some drivers state it."""
    framebuffer_mib: int | None = None

    @property
    def mig_profile(self) -> tuple[str, ...] | None:
        """The slices, memory and suffix of the MIG instance that it needs, if it needs one."""
        found = re.search(r"-([0-9]+)-([0-9]+)[A-Z]([A-Z]*)$", self.description or "")
        return found.groups() if found else None


@dataclass(frozen=True, slots=True)
class Mdev:
    """A mediated device: one vGPU on a parent function."""

    uuid: str
    type: str | None
    parent: PciAddress
    iommu_group: int | None = None
    vfio_device: str | None = None
    autostart: bool = False
    """Whether mdevctl's definition says that it starts with its parent."""


@dataclass(frozen=True, order=True, slots=True)
class VgpuType:
    """A type of NVIDIA's vendor VFIO framework, which has no mdevs."""

    number: int
    description: str


@dataclass(frozen=True, slots=True)
class VendorVfio:
    """The state of one function under NVIDIA's vendor VFIO framework."""

    creatable: tuple[VgpuType, ...]
    current: int | None
    """0 when the function carries no vGPU; None when that could not be read."""


@dataclass(frozen=True, slots=True)
class Function:
    """The card's physical function or one of its VFs. Either can be the parent of vGPUs."""

    address: PciAddress
    product_id: str | None = None
    driver: str | None = None
    iommu_group: int | None = None
    mdev_available: Mapping[str, int | None] = field(default_factory=dict)
    """This function's `available_instances` by type; None where it could not be read."""
    mdevs: tuple[Mdev, ...] = ()
    vendor_vfio: VendorVfio | None = None
    vfio_device: str | None = None
    """Its node under /dev/vfio/devices, where the kernel has iommufd."""
    is_direct_mapped: bool = False
    """Whether the firmware demands a 1:1 mapping for its IOMMU group, as an RMRR does."""

    def count_mdevs(self, kind: str) -> int:
        return sum(mdev.type == kind for mdev in self.mdevs)


@dataclass(frozen=True, slots=True)
class Nameplate:
    """What a card's driver and the host's firmware tell of it. None is unknown."""

    driver_version: str | None = None
    firmware: str | None = None
    uuid: str | None = None
    slot: str | None = None
    """The name that the firmware gives its physical slot."""


@dataclass(frozen=True)
class Gpu:
    """A physical GPU as one scan of sysfs found it."""

    id: PciId
    vendor: str
    model: str
    physical: Function
    subsystem: PciId | None = None
    numa_node: int | None = None
    iommu_group: IommuGroup | None = None
    health: Health = Health.UNKNOWN
    """What the bus alone says at this moment. The verdict is in `Snapshot.health`."""
    vitals: Vitals = field(default_factory=Vitals, compare=False)
    total_vfs: int = 0
    vf_product: str | None = None
    vfs: tuple[Function, ...] = ()
    mdev_types: tuple[MdevType, ...] = ()
    gpu_instances: int | None = None
    """How many MIG instances it has, where it can create vGPUs on them and the driver says."""
    upstream: tuple[str, ...] = ()
    """Its root bus, such as pci0000:3a, and then each bridge down to the card."""
    vendors_trait: str | None = None
    """The model trait from a vendor's file, for a card that the catalogue lacks."""
    complete: bool = True
    """False when an attribute could not be read: what seems absent may be there."""

    @property
    def address(self) -> PciAddress:
        return self.physical.address

    @property
    def driver(self) -> str | None:
        return self.physical.driver

    @cached_property
    def functions(self) -> tuple[Function, ...]:
        return (self.physical, *self.vfs)

    @property
    def group_members(self) -> tuple[GroupMember, ...]:
        """The other functions in the card's IOMMU group."""
        return self.iommu_group.others if self.iommu_group else ()

    @cached_property
    def mdev_parents(self) -> tuple[Function, ...]:
        return tuple(function for function in self.functions if function.mdev_available)

    @cached_property
    def mdevs(self) -> tuple[Mdev, ...]:
        return tuple(mdev for function in self.functions for mdev in function.mdevs)

    def count_mdevs(self, kind: str) -> int:
        return sum(function.count_mdevs(kind) for function in self.functions)

    @cached_property
    def vgpu_types(self) -> tuple[VgpuType, ...]:
        listings = (function.vendor_vfio for function in self.functions)
        by_number = {kind.number: kind for each in listings if each for kind in each.creatable}
        return tuple(sorted(by_number.values()))

    @cached_property
    def has_vgpu(self) -> bool:
        """Whether the card supports vGPUs. A full vendor VFIO card does, but lists no types."""
        return bool(self.mdev_types) or any(each.vendor_vfio for each in self.functions)

    @property
    def vfs_are_off(self) -> bool:
        return bool(self.total_vfs and not self.vfs)

    @property
    def lacks_vfs(self) -> bool:
        """Whether it needs VFs for vGPUs, and they are off. A T4 has VFs, and never uses them."""
        before_ampere = self.id.vendor == "10de" and self.id.product < "2000"
        return self.vfs_are_off and not before_ampere

    def could_have_vf(self, address: PciAddress) -> bool:
        """Whether a VF of this card could have the address, even while the VFs are off.

        A GPU is alone on its bus, and its VFs take the function numbers after its own.
        """
        same_bus = (address.domain, address.bus) == (self.address.domain, self.address.bus)
        return bool(self.total_vfs) and same_bus and address > self.address

    def possible_vfs(self) -> Iterator[PciFunction]:
        pci_id = PciId(self.id.vendor, self.vf_product or self.id.product)
        for number in range(256):
            address = PciAddress(self.address.domain, self.address.bus, *divmod(number, 8))
            if self.could_have_vf(address):
                yield PciFunction(address, pci_id, self.address)
