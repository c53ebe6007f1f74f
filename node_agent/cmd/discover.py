"""The `discover` command. Its tables come from the published form, and so serve any host."""

from collections.abc import Sequence

from node_agent.agent import inventory
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host, add_saved_fleet
from node_agent.model.gpu import Health
from node_agent.model.text import counted
from node_agent.policy.health import report
from node_agent.status import DeviceDetails, GpuDetails, GpuDevice, GuestStatus


def add_commands(commands: CommandLine) -> None:
    command = commands.add("discover", "list the GPUs", discover)
    add_host(command)
    add_saved_fleet(command)


def discover(call: Invocation) -> int:
    if call.is_about_other_host:
        return _of_remote_host(call)
    agent = call.agent()
    result = inventory.gpus.run(agent, Arguments())
    output.print_warnings(result.warnings)
    if call.wants_table:
        _print_tables(result.gpu_devices, result.gpu)
    else:
        call.show(result)
    return 0


def _of_remote_host(call: Invocation) -> int:
    with call.remote_host() as host:
        if call.wants_table:
            _print_tables(host.status.gpu_devices, host.status.gpu)
            print(f"\n{host.age.sentence(host.name)}")
        else:
            published = {name: host.raw_status[name] for name in ("gpuDevices", "gpu")}
            call.show(published | {"warnings": []} | host.fields())
    return 0


def _print_tables(devices: list[GpuDevice], details: GpuDetails) -> None:
    off_the_bus = [device for device in details.vendor_devices if device.pci_address is None]
    if devices:
        _print_cards(devices, details)
        _print_creatable(devices)
        _print_guests(details.guests or [])
    else:
        print("No GPUs found on the PCI bus." if off_the_bus else "No GPUs found.")
    health = {True: Health.HEALTHY, False: Health.UNHEALTHY, None: Health.UNKNOWN}
    rows = [
        (d.uuid, f"{d.vendor} {d.model}", d.minor, health[d.healthy], d.file) for d in off_the_bus
    ]
    _print_section(("UUID", "DEVICE", "MINOR", "HEALTH", "VENDOR FILE"), rows)


def _print_cards(devices: list[GpuDevice], details: GpuDetails) -> None:
    cards = {card.pci_address: card for card in details.devices or ()}
    fences = {fence.pci_address: fence for fence in details.fences or ()}

    def row(device: GpuDevice) -> tuple[object, ...]:
        card = cards.get(device.pci_address) or DeviceDetails(device.pci_address)
        standing = ", fence unknown" if details.fences_known is False else ""
        if fence := fences.get(device.pci_address):
            standing = ", fenced" if fence.effective else ", still schedulable"
        return (
            device.pci_address,
            f"{device.vendor} {device.model}",
            f"{device.vendor_id}:{device.product_id}",
            device.driver,
            device.numa_node,
            device.iommu_group,
            f"{len(card.vfs)}/{card.total_vfs}" if card.total_vfs else None,
            f"{device.health}{standing}",
            _vgpu_summary(device, card),
        )

    header = ("ADDRESS", "GPU", "ID", "DRIVER", "NUMA", "IOMMU", "VFS", "HEALTH", "VGPU")
    output.print_table(header, map(row, devices))
    for device in devices:
        address = device.pci_address
        lines = []
        if device.health in (Health.DEGRADED, Health.UNHEALTHY):
            lines.append(f"{address} is {device.health}. {device.health_message or ''}")
        if address in fences:
            lines.append(report.published_fence_sentence(fences[address], address))
        for line in lines:
            print("", output.coloured(output.wrapped(line)), sep="\n")


def _print_creatable(devices: list[GpuDevice]) -> None:
    rows = [
        (
            device.pci_address,
            kind.name,
            kind.description,
            f"{kind.available_instances} of {kind.max_instances or '?'}",
        )
        for device in devices
        for kind in device.mdev_types
        if kind.available_instances
    ]
    _print_section(("ADDRESS", "CAN CREATE", "DESCRIPTION", "AVAILABLE"), rows)


def _print_guests(guests: list[GuestStatus]) -> None:
    rows = [
        (
            part.gpu,
            guest.name,
            guest.id,
            "running" if guest.running else "shut off",
            f"mdev {part.mdev}" if part.mdev else part.function,
        )
        for guest in guests
        for part in guest.devices
    ]
    rows.sort(key=lambda row: str(row[0]))
    _print_section(("ADDRESS", "HELD BY", "GUEST ID", "STATE", "DEVICE"), rows)


def _print_section(header: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        output.print_table(header, rows)


def _vgpu_summary(device: GpuDevice, card: DeviceDetails) -> str | None:
    if device.mdev_types:
        return f"{counted(len(device.mdev_types), 'type')}, {counted(len(card.mdevs), 'mdev')}"
    has_vgpu = device.vgpu_types or any(vf.vgpu_type for vf in card.vfs)
    return f"{counted(len(device.vgpu_types), 'type')}, vendor VFIO" if has_vgpu else None
