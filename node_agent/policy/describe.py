"""The host in the JSON form that `discover` and the Hypervisor status share."""

from collections import Counter

from node_agent import __version__
from node_agent.model.gpu import Function, Gpu, Nameplate
from node_agent.model.health import GpuHealth, HostHealth
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json, known
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind, Topic, Usage
from node_agent.model.virt import LibvirtView
from node_agent.policy.capacity import available_instances
from node_agent.policy.topology import links


def gpu_devices(host: Host, health: HostHealth) -> dict[PciAddress, Json]:
    """Return the entries of `gpuDevices` in address order, including GPUs that have vanished."""
    devices = {gpu.address: _present(gpu) for gpu in host.gpus}
    for address, gpu in health.gpus.items():
        if not gpu.present:
            devices[address] = _vanished(gpu)
        if address in devices:
            devices[address] |= health_fields(gpu)
    return dict(sorted(devices.items()))


def health_fields(gpu: GpuHealth) -> Json:
    return known(
        health=gpu.health.value,
        healthReason=gpu.reason,
        healthMessage=gpu.message,
        fenced=gpu.fence_holds or None,
    )


def _identity(gpu: Gpu | GpuHealth) -> Json:
    return known(
        pciAddress=str(gpu.address),
        vendor=gpu.vendor,
        model=gpu.model,
        vendorId=gpu.id.vendor,
        productId=gpu.id.product,
    )


def _vanished(gpu: GpuHealth) -> Json:
    return known(
        **_identity(gpu), numaNode=gpu.numa_node, mdevCapable=False, mdevTypes=[], vgpuTypes=[]
    )


def _present(gpu: Gpu) -> Json:
    return known(
        **_identity(gpu),
        driver=gpu.driver,
        numaNode=gpu.numa_node,
        iommuGroup=gpu.physical.iommu_group,
        health=gpu.health.value,
        mdevCapable=bool(gpu.mdev_types),
        mdevTypes=[
            known(
                name=kind.name,
                description=kind.description,
                maxInstances=kind.max_instances,
                availableInstances=available_instances(gpu, kind),
            )
            for kind in gpu.mdev_types
        ],
        vgpuTypes=[
            {"name": str(kind.number), "description": kind.description} for kind in gpu.vgpu_types
        ],
    )


def details(snapshot: Snapshot) -> Json:
    """Return `status.gpu`, which holds everything that `gpuDevices` has no field for."""
    host, view = snapshot.host, snapshot.host.libvirt.view
    return known(
        count=len(host.gpus),
        models=model_summary(host),
        agentVersion=__version__,
        kernel=host.hardware.kernel,
        numaNodes=[known(id=node.id, cpus=node.cpus) for node in host.hardware.numa_nodes],
        devices=[_card(gpu, host.nameplate(gpu.address)) for gpu in host.gpus],
        libvirt=_libvirt(view) if view else None,
        guestsKnown=host.libvirt.is_current,
        guests=_guests(snapshot.usage) if view else None,
        fencesKnown=Topic.FENCES not in snapshot.usage.unknown,
        topology=links.describe(links.of(host)),
        vendorDevices=_vendor_devices(host) or None,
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


def _card(gpu: Gpu, nameplate: Nameplate) -> Json:
    members = [
        known(
            pciAddress=str(member.address),
            pciClass=None if member.pci_class is None else f"{member.pci_class:04x}",
            driver=member.driver,
        )
        for member in gpu.group_members
    ]
    mdevs = [
        known(uuid=mdev.uuid, type=mdev.type, parent=str(mdev.parent), iommuGroup=mdev.iommu_group)
        for mdev in gpu.mdevs
    ]
    return known(
        pciAddress=str(gpu.address),
        subsystemId=_text(gpu.subsystem),
        driverVersion=nameplate.driver_version,
        firmwareVersion=nameplate.firmware,
        iommuGroupMembers=members or None,
        totalVfs=gpu.total_vfs or None,
        vfs=[_virtual_function(vf) for vf in gpu.vfs] or None,
        mdevs=mdevs or None,
    )


def _virtual_function(vf: Function) -> Json:
    current = vf.vendor_vfio.current if vf.vendor_vfio else None
    return known(
        pciAddress=str(vf.address),
        productId=vf.product_id,
        driver=vf.driver,
        iommuGroup=vf.iommu_group,
        vgpuType=str(current) if current else None,
    )


def _libvirt(view: LibvirtView) -> Json:
    return known(
        backend=view.backend,
        version=view.version,
        hypervisorVersion=view.hypervisor_version,
        cells=[known(id=cell.id, cpus=cell.cpus, memoryMiB=cell.memory_mib) for cell in view.cells],
    )


def _guests(usage: Usage) -> list[Json]:
    return [
        {
            "id": guest.id,
            "name": guest.name,
            "running": guest.running,
            "devices": [
                known(
                    gpu=_text(holding.card),
                    function=_text(holding.function),
                    mdev=holding.mdev,
                    mdevType=holding.mdev_type,
                )
                for holding in held
            ],
        }
        for guest, held in usage.held_by(HolderKind.GUEST).items()
    ]


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _vendor_devices(host: Host) -> list[Json]:
    return [
        known(
            uuid=device.uuid,
            vendor=device.vendor,
            model=device.model,
            minor=device.minor,
            pciAddress=_text(device.address),
            resources=dict(device.resources),
            healthy=device.healthy,
            message=device.complaint if device.healthy is False else None,
            file=device.file,
        )
        for device in host.vendor.devices
    ]
