"""The host in the form that `discover` and the Hypervisor status share."""

import copy
from collections import Counter

from node_agent import __version__
from node_agent.model.gpu import Function, Gpu, Health, Nameplate
from node_agent.model.health import GpuHealth, HostHealth
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind, Holding, Topic, Usage
from node_agent.model.virt import LibvirtView
from node_agent.policy import memo
from node_agent.policy.capacity import available_instances
from node_agent.policy.health import report
from node_agent.policy.topology import links
from node_agent.status import (
    CellStatus,
    DeviceDetails,
    GpuDetails,
    GpuDevice,
    GroupMemberStatus,
    GuestDevice,
    GuestStatus,
    LibvirtDetails,
    MdevStatus,
    MdevTypeStatus,
    NumaNodeStatus,
    VendorDeviceStatus,
    VfStatus,
    VgpuTypeStatus,
)


def gpu_devices(host: Host, health: HostHealth) -> dict[PciAddress, GpuDevice]:
    """Return the entries of `gpuDevices` in address order, including GPUs that have vanished."""
    devices = {gpu.address: copy.copy(_present(gpu)) for gpu in host.gpus}
    for address, verdict in health.gpus.items():
        if not verdict.present:
            devices[address] = _vanished(verdict)
        if address in devices:
            set_health(devices[address], verdict)
    return dict(sorted(devices.items()))


def set_health(device: GpuDevice, verdict: GpuHealth | None) -> None:
    """Give the entry this verdict. Without one, its health is unknown."""
    device.health = verdict.health if verdict else Health.UNKNOWN
    device.health_reason = verdict.reason if verdict else None
    device.health_message = verdict.message if verdict else None
    device.fenced = bool(verdict and verdict.fence_holds)


def _vanished(gpu: GpuHealth) -> GpuDevice:
    return GpuDevice(
        pci_address=str(gpu.address),
        vendor=gpu.vendor,
        model=gpu.model,
        vendor_id=gpu.id.vendor,
        product_id=gpu.id.product,
        numa_node=gpu.numa_node,
        health=gpu.health,
        mdev_capable=False,
        mdev_types=[],
        vgpu_types=[],
    )


@memo.per_card
def _present(gpu: Gpu) -> GpuDevice:
    mdev_types = [
        MdevTypeStatus(
            kind.name, kind.description, kind.max_instances, available_instances(gpu, kind)
        )
        for kind in gpu.mdev_types
    ]
    return GpuDevice(
        pci_address=str(gpu.address),
        vendor=gpu.vendor,
        model=gpu.model,
        vendor_id=gpu.id.vendor,
        product_id=gpu.id.product,
        driver=gpu.driver,
        numa_node=gpu.numa_node,
        iommu_group=gpu.physical.iommu_group,
        health=gpu.health,
        mdev_capable=bool(mdev_types),
        mdev_types=mdev_types,
        vgpu_types=[VgpuTypeStatus(str(kind.number), kind.description) for kind in gpu.vgpu_types],
    )


def details(snapshot: Snapshot) -> GpuDetails:
    """Return the part of `status.gpu` that needs no server."""
    host = snapshot.host
    view = host.libvirt.view
    return GpuDetails(
        count=len(host.gpus),
        models=model_summary(host),
        agent_version=__version__,
        kernel=host.hardware.kernel,
        numa_nodes=[NumaNodeStatus(node.id, node.cpus) for node in host.hardware.numa_nodes],
        devices=[_card(gpu, host.nameplate(gpu.address)) for gpu in host.gpus],
        libvirt=_libvirt(view) if view else None,
        guests_known=host.libvirt.is_current,
        guests=_guests(snapshot.usage, view) if view else None,
        fences_known=Topic.FENCES not in snapshot.usage.unknown,
        fences=report.fences(snapshot.health),
        topology=links.describe(links.of(host)),
        vendor_devices=_vendor_devices(host),
    )


def model_summary(host: Host) -> str:
    models = Counter(f"{gpu.vendor} {gpu.model}" for gpu in host.gpus)
    return ", ".join(f"{count}x {model}" for model, count in sorted(models.items()))


def domain_capabilities(view: LibvirtView) -> Json:
    capabilities = view.domain_capabilities
    return known(
        arch=capabilities.arch,
        hypervisorType=capabilities.hypervisor_type,
        supportedDevices=list(capabilities.devices),
        supportedCpuModes=list(capabilities.cpu_modes),
        supportedFeatures=list(capabilities.features),
    )


def node_devices(view: LibvirtView) -> list[Json] | None:
    if view.pci_devices is None:
        return None
    functions = [
        known(
            pciAddress=str(device.address),
            vendorId=device.id.vendor,
            productId=device.id.product,
            driver=device.driver,
            numaNode=device.numa_node,
            iommuGroup=device.iommu_group,
            availableInstances=dict(device.mdev_available) or None,
        )
        for device in view.pci_devices
    ]
    return functions + [
        known(mdev=mdev.uuid, type=mdev.type, parent=_text(mdev.parent)) for mdev in view.mdevs
    ]


@memo.per_card
def _card(gpu: Gpu, nameplate: Nameplate) -> DeviceDetails:
    members = [
        GroupMemberStatus(
            str(member.address),
            None if member.pci_class is None else f"{member.pci_class:04x}",
            member.driver,
        )
        for member in gpu.group_members
    ]
    mdevs = [
        MdevStatus(
            uuid=mdev.uuid, type=mdev.type, parent=str(mdev.parent), iommu_group=mdev.iommu_group
        )
        for mdev in gpu.mdevs
    ]
    return DeviceDetails(
        pci_address=str(gpu.address),
        subsystem_id=_text(gpu.subsystem),
        driver_version=nameplate.driver_version,
        firmware_version=nameplate.firmware,
        iommu_group_members=members,
        total_vfs=gpu.total_vfs or None,
        vfs=[_virtual_function(vf) for vf in gpu.vfs],
        mdevs=mdevs,
    )


def _virtual_function(vf: Function) -> VfStatus:
    current = vf.vendor_vfio.current if vf.vendor_vfio else None
    vgpu_type = str(current) if current else None
    return VfStatus(str(vf.address), vf.product_id, vf.driver, vf.iommu_group, vgpu_type)


def _libvirt(view: LibvirtView) -> LibvirtDetails:
    cells = [CellStatus(cell.id, cell.cpus, cell.memory_mib) for cell in view.cells]
    return LibvirtDetails(view.backend, view.version, view.hypervisor_version, cells)


def _guests(usage: Usage, view: LibvirtView) -> list[GuestStatus]:
    projects = {guest.id: guest.tenant.project_id for guest in view.guests}
    return [
        GuestStatus(
            guest.id,
            guest.name,
            guest.running,
            [*map(_guest_device, holdings)],
            projects.get(guest.id),
        )
        for guest, holdings in usage.held_by(HolderKind.GUEST).items()
    ]


def _guest_device(held: Holding) -> GuestDevice:
    return GuestDevice(_text(held.card), _text(held.function), held.mdev, held.mdev_type)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _vendor_devices(host: Host) -> list[VendorDeviceStatus]:
    return [
        VendorDeviceStatus(
            uuid=device.uuid,
            vendor=device.vendor,
            model=device.model,
            minor=device.minor,
            pci_address=_text(device.address),
            resources=dict(device.resources),
            healthy=device.healthy,
            message=device.complaint if device.healthy is False else None,
            file=device.file,
        )
        for device in host.vendor.devices
    ]
