"""`discover` and `capture`: the commands that only read the host."""

import argparse
from pathlib import Path

from node_agent.cmd import output, settings
from node_agent.host.scan import scan
from node_agent.host.sysroot import open_sysroot
from node_agent.model.gpu import Gpu
from node_agent.model.host import Host
from node_agent.model.text import counted
from node_agent.operations import survey
from node_agent.policy import describe
from node_agent.policy.capacity import available_instances
from node_agent.policy.holdings import holdings


def discover(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    host = survey.read_host(conf, open_sysroot(conf.discovery.sysroot))
    output.print_warnings(host.warnings)
    if output.for_people(arguments):
        _print_tables(host)
        return 0
    view = host.libvirt.view
    document = describe.known(
        gpuDevices=[describe.gpu_device(gpu) for gpu in host.gpus],
        gpu=describe.details(host),
        domainCapabilities=describe.domain_capabilities(view) if view else None,
        nodeDevices=describe.node_devices(view) if view else None,
        warnings=list(host.warnings),
    )
    output.print_document(arguments, document)
    return 0


def capture(arguments: argparse.Namespace) -> int:
    from node_agent.host import capture as recorder

    conf = settings.load(arguments)
    root = open_sysroot(conf.discovery.sysroot)
    gpus = scan(root, survey.gpu_rules(conf)).gpus
    saved = recorder.capture(root, Path(arguments.target), (gpu.id for gpu in gpus))
    output.print_warnings(saved.warnings)
    if output.for_people(arguments):
        print(
            f"Saved {counted(saved.functions, 'PCI function')}, {counted(len(gpus), 'GPU')} among "
            f"them, to {arguments.target} ({saved.size / 1024:.0f} KiB)."
        )
    else:
        document = {"path": arguments.target, "functions": saved.functions, "gpus": len(gpus)}
        output.print_document(arguments, document | {"warnings": list(saved.warnings)})
    return 0


def _print_tables(host: Host) -> None:
    if not host.gpus:
        print("No GPUs found.")
        return
    output.print_table(
        ("ADDRESS", "GPU", "ID", "DRIVER", "NUMA", "IOMMU", "VFS", "HEALTH", "VGPU"),
        (
            (
                *(gpu.address, f"{gpu.vendor} {gpu.model}", gpu.id, gpu.driver, gpu.numa_node),
                gpu.physical.iommu_group,
                f"{len(gpu.vfs)}/{gpu.total_vfs}" if gpu.total_vfs else None,
                *(gpu.health, _vgpu_summary(gpu)),
            )
            for gpu in host.gpus
        ),
    )
    creatable = [
        (gpu.address, kind.name, kind.description, f"{free} of {kind.max_instances or '?'}")
        for gpu in host.gpus
        for kind in gpu.mdev_types
        if (free := available_instances(gpu, kind))
    ]
    if creatable:
        print()
        output.print_table(("ADDRESS", "CAN CREATE", "DESCRIPTION", "AVAILABLE"), creatable)
    held = [
        (
            *(each.gpu, guest.name, guest.id, "running" if guest.running else "shut off"),
            f"mdev {each.mdev}" if each.mdev else each.function,
        )
        for guest, devices in holdings(host).items()
        for each in devices
    ]
    if held:
        print()
        header = ("ADDRESS", "HELD BY", "GUEST ID", "STATE", "DEVICE")
        output.print_table(header, sorted(held, key=lambda row: str(row[0])))


def _vgpu_summary(gpu: Gpu) -> str | None:
    if gpu.mdev_types:
        return f"{counted(len(gpu.mdev_types), 'type')}, {counted(len(gpu.mdevs), 'mdev')}"
    return f"{counted(len(gpu.vgpu_types), 'type')}, vendor VFIO" if gpu.has_vgpu else None
