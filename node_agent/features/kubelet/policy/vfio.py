"""The vfio plugin's units: IOMMU groups, each named after one function or mdev in it."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from node_agent.features.kubelet.model import VFIO, KubeletRules, Unit
from node_agent.features.kubelet.policy.units import UnitChecker
from node_agent.model.gpu import Function, Gpu, Mdev
from node_agent.model.pci import is_vfio_driver
from node_agent.model.usage import Unit as UsageUnit
from node_agent.policy import card_usage


@dataclass(frozen=True, slots=True)
class Kind:
    """A kind of VFIO device, whose units make up one resource."""

    key: str
    """Its key in [kubelet] resource_names."""
    name: str
    selector: str


def kinds(gpu: Gpu) -> Iterator[tuple[Function | Mdev, Kind]]:
    """Yield (device, kind) pairs for the card's functions and mdevs that VFIO can give out."""
    labels = {kind.name: kind.description for kind in gpu.mdev_types}
    for function in gpu.functions:
        pci_id = f"{gpu.id.vendor}:{function.product_id or gpu.id.product}"
        if function.vendor_vfio and (number := function.vendor_vfio.current):
            yield function, Kind(str(number), f"{pci_id}_{number}", pci_id)
        elif is_vfio_driver(function.driver) and not function.vendor_vfio:
            yield function, Kind(pci_id, pci_id, pci_id)
        for mdev in function.mdevs:
            if mdev.type:
                yield mdev, Kind(mdev.type.lower(), mdev.type, labels.get(mdev.type) or mdev.type)


def units(checker: UnitChecker, rules: KubeletRules) -> Iterator[tuple[str, Unit]]:
    """Yield (resource name, unit) pairs."""
    snapshot, groups = checker.snapshot, set()
    present = snapshot.host.hardware.vfio_nodes
    for gpu in checker.gpus_of(VFIO):
        for device, kind in kinds(gpu):
            name = device.uuid if isinstance(device, Mdev) else str(device.address)
            if name in snapshot.lifecycle.test_mdevs or device.iommu_group in groups:
                continue
            if device.iommu_group is not None:
                groups.add(device.iommu_group)
            resource = rules.names.get(kind.key) or f"{rules.prefix}/{_sanitised(kind.name)}"
            unit = UsageUnit((gpu.address,), part=name)
            if device is gpu.physical:
                unit = card_usage.group_of(snapshot.usage, gpu)
            cards, found = unit.cards, checker.obstacle(VFIO, resource, name, unit)
            offered = Unit(
                name,
                cards,
                checker.numa_nodes(cards),
                found.cause if found else obstacle(gpu, device, present),
                nodes(device, present),
                addresses=(name,),
                is_mdev=isinstance(device, Mdev),
                selector=kind.selector,
            )
            yield resource, offered


def obstacle(gpu: Gpu, device: Function | Mdev, present: Collection[str]) -> str | None:
    if device.iommu_group is None:
        return f"{gpu.address} has no IOMMU group"
    if device is gpu.physical and not is_vfio_driver(gpu.driver):
        return f"{gpu.address} is not bound to vfio-pci"
    if device.iommu_group == gpu.physical.iommu_group:
        members = gpu.iommu_group.others if gpu.iommu_group else ()
        blocking = [each.address for each in members if each.blocks_vfio]
        if blocking or not is_vfio_driver(gpu.driver):
            return f"{(*blocking, gpu.address)[0]} is in its IOMMU group, on a host driver"
    return None if nodes(device, present) else f"/dev/vfio/{device.iommu_group} does not exist"


def nodes(device: Function | Mdev, present: Collection[str]) -> tuple[str, ...]:
    """Return the device nodes for VFIO groups, iommufd or both, whichever the kernel has.

    If /dev/vfio cannot be seen, it assumes groups.
    """
    found: tuple[str, ...] = ()
    if str(device.iommu_group) in present or not present:
        found += ("/dev/vfio/vfio", f"/dev/vfio/{device.iommu_group}")
    if f"devices/{device.vfio_device}" in present:
        found += ("/dev/iommu", f"/dev/vfio/devices/{device.vfio_device}")
    return found


def _sanitised(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:63].strip("_.-")
