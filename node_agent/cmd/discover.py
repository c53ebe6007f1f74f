"""`discover` and `capture`: the commands that only read the host."""

import argparse
from pathlib import Path

from node_agent.agent import survey
from node_agent.agent.builder import gpu_rules
from node_agent.cmd import output, settings
from node_agent.host.scan import scan
from node_agent.host.sysroot import open_sysroot
from node_agent.model.gpu import Gpu, Health
from node_agent.model.health import GpuHealth, HostHealth
from node_agent.model.host import Host
from node_agent.model.text import counted
from node_agent.policy import details, vendors
from node_agent.policy.capacity import available_instances
from node_agent.policy.holdings import holdings


def discover(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    host = survey.read_host(conf, open_sysroot(conf.discovery.sysroot))
    snapshot, _ = survey.look_only(conf, host)
    output.print_warnings(details.warnings(host))
    if output.for_people(arguments):
        _print_tables(host, snapshot.health)
        _print_standing_alone(host)
        return 0
    output.print_document(arguments, details.inventory(host, snapshot.health))
    return 0


def capture(arguments: argparse.Namespace) -> int:
    from node_agent.host import capture as recorder

    conf = settings.load(arguments)
    root = open_sysroot(conf.discovery.sysroot)
    gpus = scan(root, gpu_rules(conf)).gpus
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


def _print_tables(host: Host, health: HostHealth) -> None:
    if not health.gpus:
        print("No GPUs found on the PCI bus." if host.vendor.devices else "No GPUs found.")
        return
    gpus = {gpu.address: gpu for gpu in host.gpus}
    output.print_table(
        ("ADDRESS", "GPU", "ID", "DRIVER", "NUMA", "IOMMU", "VFS", "HEALTH", "VGPU"),
        (_row(each, gpus.get(address)) for address, each in health.gpus.items()),
    )
    for each in health.gpus.values():
        if each.health in (Health.DEGRADED, Health.UNHEALTHY):
            print(f"\n{each.address} is {each.health}. {each.message}")
        if each.fence and each.is_fenced:
            print(
                f"\n{each.address} is fenced until {each.fence.until}. Reason: {each.fence.reason}"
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


def _print_standing_alone(host: Host) -> None:
    if devices := vendors.standing_alone(host):
        print()
        health = {True: Health.HEALTHY, False: Health.UNHEALTHY, None: Health.UNKNOWN}
        rows = (
            (d.uuid, f"{d.vendor} {d.model}", d.minor, health[d.healthy], d.file) for d in devices
        )
        output.print_table(("UUID", "DEVICE", "MINOR", "HEALTH", "VENDOR FILE"), rows)


def _row(verdict: GpuHealth, gpu: Gpu | None) -> tuple[object, ...]:
    return (
        *(verdict.address, f"{verdict.vendor} {verdict.model}", verdict.id),
        *(gpu and gpu.driver, verdict.numa_node, gpu and gpu.physical.iommu_group),
        f"{len(gpu.vfs)}/{gpu.total_vfs}" if gpu and gpu.total_vfs else None,
        f"{verdict.health}, fenced" if verdict.is_fenced else verdict.health,
        gpu and _vgpu_summary(gpu),
    )


def _vgpu_summary(gpu: Gpu) -> str | None:
    if gpu.mdev_types:
        return f"{counted(len(gpu.mdev_types), 'type')}, {counted(len(gpu.mdevs), 'mdev')}"
    return f"{counted(len(gpu.vgpu_types), 'type')}, vendor VFIO" if gpu.has_vgpu else None
