"""`discover` and `capture`: the commands that only read the host."""

from pathlib import Path

from node_agent.agent import inventory
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments
from node_agent.agent.sources import gpu_rules
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.host.scan import scan
from node_agent.host.sysroot import open_sysroot
from node_agent.model.gpu import Gpu, Health
from node_agent.model.health import GpuHealth
from node_agent.model.host import Host
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.model.usage import HolderKind, Topic
from node_agent.policy import vendors
from node_agent.policy.capacity import available_instances
from node_agent.policy.health import report


def add_commands(commands: CommandLine) -> None:
    commands.add("discover", "list the GPUs", discover)
    saving = commands.add("capture", "save this host for --sysroot", capture)
    saving.add_argument("target", metavar="OUT.tar.gz")


def discover(call: Invocation) -> int:
    agent = call.agent()
    result = inventory.gpus.run(agent, Arguments())
    output.print_warnings(result.warnings)
    if call.wants_table:
        _print_tables(agent.snapshot())
        _print_vendor_devices(agent.snapshot().host)
    else:
        call.show(result)
    return 0


def capture(call: Invocation) -> int:
    from node_agent.host import capture as recorder

    root, target = open_sysroot(call.settings.discovery.sysroot), call.arguments.target
    gpus = scan(root, gpu_rules(call.settings)).gpus
    saved = recorder.capture(root, Path(target), (gpu.id for gpu in gpus))
    output.print_warnings(saved.warnings)
    if call.wants_table:
        print(
            f"Saved {counted(saved.functions, 'PCI function')}, {counted(len(gpus), 'GPU')} among "
            f"them, to {target} ({saved.size / 1024:.0f} KiB)."
        )
    else:
        document = {"path": target, "functions": saved.functions, "gpus": len(gpus)}
        call.show(document | {"warnings": list(saved.warnings)})
    return 0


def _print_tables(snapshot: Snapshot) -> None:
    host, health = snapshot.host, snapshot.health
    fences_known = Topic.FENCES not in snapshot.usage.unknown
    if not health.gpus:
        print("No GPUs found on the PCI bus." if host.vendor.devices else "No GPUs found.")
        return
    gpus = {gpu.address: gpu for gpu in host.gpus}
    output.print_table(
        ("ADDRESS", "GPU", "ID", "DRIVER", "NUMA", "IOMMU", "VFS", "HEALTH", "VGPU"),
        (_row(each, gpus.get(address), fences_known) for address, each in health.gpus.items()),
    )
    for each in health.gpus.values():
        if each.health in (Health.DEGRADED, Health.UNHEALTHY):
            print(f"\n{each.address} is {each.health}. {each.message}")
        if each.fence:
            print(f"\n{report.fence_sentence(each, each.address)}")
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
            *(each.card, guest.name, guest.id, "running" if guest.running else "shut off"),
            f"mdev {each.mdev}" if each.mdev else each.function,
        )
        for guest, devices in snapshot.usage.held_by(HolderKind.GUEST).items()
        for each in devices
    ]
    if held:
        print()
        header = ("ADDRESS", "HELD BY", "GUEST ID", "STATE", "DEVICE")
        output.print_table(header, sorted(held, key=lambda row: str(row[0])))


def _print_vendor_devices(host: Host) -> None:
    """Print the devices that only a vendor file describes."""
    if devices := vendors.without_address(host):
        print()
        health = {True: Health.HEALTHY, False: Health.UNHEALTHY, None: Health.UNKNOWN}
        rows = (
            (d.uuid, f"{d.vendor} {d.model}", d.minor, health[d.healthy], d.file) for d in devices
        )
        output.print_table(("UUID", "DEVICE", "MINOR", "HEALTH", "VENDOR FILE"), rows)


def _row(verdict: GpuHealth, gpu: Gpu | None, fences_known: bool) -> tuple[object, ...]:
    fence = "" if fences_known else ", fence unknown"
    if verdict.fence:
        fence = f", {report.standing(verdict)}"
    return (
        *(verdict.address, f"{verdict.vendor} {verdict.model}", verdict.id),
        *(gpu and gpu.driver, verdict.numa_node, gpu and gpu.physical.iommu_group),
        f"{len(gpu.vfs)}/{gpu.total_vfs}" if gpu and gpu.total_vfs else None,
        f"{verdict.health}{fence}",
        gpu and _vgpu_summary(gpu),
    )


def _vgpu_summary(gpu: Gpu) -> str | None:
    if gpu.mdev_types:
        return f"{counted(len(gpu.mdev_types), 'type')}, {counted(len(gpu.mdevs), 'mdev')}"
    return f"{counted(len(gpu.vgpu_types), 'type')}, vendor VFIO" if gpu.has_vgpu else None
