"""Reads one physical GPU, with its VFs and its IOMMU group."""

import re
from collections.abc import Collection, Iterable

from node_agent.host import nvidia, pci_names, vgpu
from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.host.vitals import read_vitals
from node_agent.model.gpu import Function, Gpu
from node_agent.model.pci import GroupMember, IommuGroup, PciAddress, PciId
from node_agent.policy import catalogue

IOMMU_GROUPS = "sys/kernel/iommu_groups"

_ROOT_BUS = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
_BRIDGE = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def read_card(attributes: Attributes, address: PciAddress, pci_id: PciId) -> Gpu:
    path = f"{PCI_DEVICES}/{address}"
    warnings = len(attributes.warnings)
    entries = attributes.names(path, required=True)
    physical = _read_function(attributes, address, entries)
    vfs = tuple(_read_vfs(attributes, path, entries))
    subsystem = _read_subsystem(attributes, path)
    group = _read_group(attributes, physical)
    mdev_types = vgpu.read_mdev_types(attributes, (physical, *vfs))
    creatable = {name for each in (physical, *vfs) for name, n in each.mdev_available.items() if n}
    on_mig = any(kind.mig_profile for kind in mdev_types if kind.name in creatable)
    gpu_instances = nvidia.count_gpu_instances(attributes.root, address) if on_mig else None
    # No trait or provider depends on the attributes that are read after this.
    complete = len(attributes.warnings) == warnings
    vendor, model = _names(attributes.root, pci_id, subsystem)
    health, vitals = read_vitals(attributes, address)
    return Gpu(
        id=pci_id,
        vendor=vendor,
        model=model,
        physical=physical,
        subsystem=subsystem,
        numa_node=attributes.numa_node(f"{path}/numa_node"),
        iommu_group=group,
        health=health,
        vitals=vitals,
        total_vfs=attributes.count(f"{path}/sriov_totalvfs") or 0,
        vf_product=attributes.unpadded_id(f"{path}/sriov_vf_device"),
        vfs=vfs,
        mdev_types=mdev_types,
        gpu_instances=gpu_instances,
        upstream=_upstream(attributes.root, path),
        complete=complete,
    )


def _read_function(
    attributes: Attributes, address: PciAddress, entries: Collection[str]
) -> Function:
    path = f"{PCI_DEVICES}/{address}"
    group = attributes.link_number(f"{path}/iommu_group")
    # VFIO's unsafe mode makes up a group for a device that no IOMMU protects.
    if group is not None and attributes.raw(f"{IOMMU_GROUPS}/{group}/name") == b"vfio-noiommu":
        group = None
    has_mdevs, has_vendor_vfio = vgpu.MDEV_TYPES in entries, vgpu.VENDOR_VFIO in entries
    vfio_devices = (
        attributes.names(f"{path}/{vgpu.VFIO_DEVICE}") if vgpu.VFIO_DEVICE in entries else []
    )
    regions = (
        attributes.raw(f"{IOMMU_GROUPS}/{group}/reserved_regions") if group is not None else None
    )
    return Function(
        address,
        product_id=attributes.pci_id(f"{path}/device"),
        driver=attributes.link_name(f"{path}/driver"),
        iommu_group=group,
        mdev_available=vgpu.read_available(attributes, path) if has_mdevs else {},
        mdevs=vgpu.read_mdevs(attributes, path, address, entries),
        vendor_vfio=vgpu.read_vendor_vfio(attributes, path) if has_vendor_vfio else None,
        vfio_device=min(vfio_devices, default=None),
        is_direct_mapped=b"direct" in (regions or b"").split(),
    )


def _read_vfs(attributes: Attributes, path: str, entries: Iterable[str]) -> Iterable[Function]:
    addresses = set()
    for link in (f"{path}/{name}" for name in entries if name.startswith("virtfn")):
        if name := attributes.link_name(link, required=True):
            try:
                addresses.add(PciAddress.parse(name))
            except ValueError as error:
                attributes.warn(link, f"is garbled: {error}")
    for address in sorted(addresses):
        if vf_entries := attributes.names(f"{PCI_DEVICES}/{address}", required=True):
            yield _read_function(attributes, address, vf_entries)


def _upstream(root: Sysroot, path: str) -> tuple[str, ...]:
    """Return the root bus and the bridges above a device. VMD's nested root bus is not a hop."""
    try:
        parts = root.readlink(path).rstrip("/").split("/")[:-1]
    except OSError:
        return ()
    buses = [index for index, part in enumerate(parts) if _ROOT_BUS.fullmatch(part)]
    if not buses:
        return ()
    return (parts[buses[0]], *filter(_BRIDGE.fullmatch, parts[buses[-1] :]))


def _read_subsystem(attributes: Attributes, path: str) -> PciId | None:
    vendor = attributes.pci_id(f"{path}/subsystem_vendor")
    product = attributes.pci_id(f"{path}/subsystem_device")
    return PciId(vendor or "0000", product) if product else None


def _read_group(attributes: Attributes, function: Function) -> IommuGroup | None:
    if function.iommu_group is None:
        return None
    # A group can also hold ACPI and platform devices, which are left out.
    addresses = attributes.addresses(f"{IOMMU_GROUPS}/{function.iommu_group}/devices")
    others = tuple(
        GroupMember(
            address,
            attributes.pci_class(f"{PCI_DEVICES}/{address}/class"),
            attributes.link_name(f"{PCI_DEVICES}/{address}/driver"),
        )
        for address in sorted(addresses - {function.address})
    )
    return IommuGroup(function.iommu_group, others)


def _names(root: Sysroot, pci_id: PciId, subsystem: PciId | None) -> tuple[str, str]:
    vendor = catalogue.VENDORS.get(pci_id.vendor)
    model = catalogue.model_name(pci_id, subsystem)
    if vendor and model:
        return vendor, model
    listed_vendor, product = pci_names.look_up(root, pci_id)
    model = pci_names.marketing_name(product) if product else f"Device {pci_id.product}"
    return vendor or listed_vendor or f"Vendor {pci_id.vendor}", model
