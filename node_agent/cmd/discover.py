"""The `discover` command. Its tables come from the published form, and so serve any host."""

from collections.abc import Sequence

from node_agent.agent import inventory
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host
from node_agent.documents import to_json
from node_agent.model.gpu import Health
from node_agent.model.plain_json import Json
from node_agent.model.text import counted
from node_agent.policy.health import report


def add_commands(commands: CommandLine) -> None:
    add_host(commands.add("discover", "list the GPUs", discover))


def discover(call: Invocation) -> int:
    if call.arguments.host:
        return _from_a_desk(call)
    agent = call.agent()
    result = inventory.gpus.run(agent, Arguments())
    output.print_warnings(result.warnings)
    if call.wants_table:
        _print_tables(
            to_json(result.gpu_devices), result.gpu, report.fences(agent.snapshot().health)
        )
    else:
        call.show(result)
    return 0


def _from_a_desk(call: Invocation) -> int:
    from node_agent.cmd import desk

    with desk.visiting(call.desk_settings, call.arguments.host) as host:
        devices, details = host.status["gpuDevices"], host.status["gpu"]
        if call.wants_table:
            _print_tables(devices, details, details.get("fences", []))
            print(f"\n{host.age.sentence(host.name)}")
        else:
            call.show({"gpuDevices": devices, "gpu": details, "warnings": []} | host.fields())
    return 0


def _print_tables(devices: list[Json], details: Json, fences: list[Json]) -> None:
    of_vendors = [each for each in details.get("vendorDevices", ()) if "pciAddress" not in each]
    if devices:
        _print_cards(devices, details, {each["pciAddress"]: each for each in fences})
        _print_creatable(devices)
        _print_guests(details.get("guests", []))
    else:
        print("No GPUs found on the PCI bus." if of_vendors else "No GPUs found.")
    health = {True: Health.HEALTHY, False: Health.UNHEALTHY, None: Health.UNKNOWN}
    rows = [
        (
            d["uuid"],
            f"{d['vendor']} {d['model']}",
            d.get("minor"),
            health[d.get("healthy")],
            d["file"],
        )
        for d in of_vendors
    ]
    _print_section(("UUID", "DEVICE", "MINOR", "HEALTH", "VENDOR FILE"), rows)


def _print_cards(devices: list[Json], details: Json, fences: dict[str, Json]) -> None:
    cards = {each["pciAddress"]: each for each in details.get("devices", ())}

    def row(device: Json) -> tuple[object, ...]:
        card, fence = cards.get(device["pciAddress"], {}), fences.get(device["pciAddress"])
        standing = "" if details.get("fencesKnown", True) else ", fence unknown"
        if fence:
            standing = ", fenced" if fence["effective"] else ", still schedulable"
        return (
            device["pciAddress"],
            f"{device['vendor']} {device['model']}",
            f"{device['vendorId']}:{device['productId']}",
            *map(device.get, ("driver", "numaNode", "iommuGroup")),
            f"{len(card.get('vfs', ()))}/{card['totalVfs']}" if "totalVfs" in card else None,
            f"{device['health']}{standing}",
            _vgpu_summary(device, card),
        )

    header = ("ADDRESS", "GPU", "ID", "DRIVER", "NUMA", "IOMMU", "VFS", "HEALTH", "VGPU")
    output.print_table(header, map(row, devices))
    for each in devices:
        address, lines = each["pciAddress"], []
        if each["health"] in (Health.DEGRADED, Health.UNHEALTHY):
            lines.append(f"{address} is {each['health']}. {each.get('healthMessage', '')}")
        if address in fences:
            lines.append(report.published_fence_sentence(fences[address], address))
        for line in lines:
            print("", output.coloured(output.wrapped(line)), sep="\n")


def _print_creatable(devices: list[Json]) -> None:
    rows = [
        (
            each["pciAddress"],
            kind["name"],
            kind.get("description"),
            f"{free} of {kind.get('maxInstances') or '?'}",
        )
        for each in devices
        for kind in each["mdevTypes"]
        if (free := kind.get("availableInstances"))
    ]
    _print_section(("ADDRESS", "CAN CREATE", "DESCRIPTION", "AVAILABLE"), rows)


def _print_guests(guests: list[Json]) -> None:
    rows = [
        (
            *(each.get("gpu"), guest["name"], guest["id"]),
            "running" if guest["running"] else "shut off",
            f"mdev {each['mdev']}" if "mdev" in each else each.get("function"),
        )
        for guest in guests
        for each in guest["devices"]
    ]
    rows.sort(key=lambda row: str(row[0]))
    _print_section(("ADDRESS", "HELD BY", "GUEST ID", "STATE", "DEVICE"), rows)


def _print_section(header: tuple[str, ...], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print()
        output.print_table(header, rows)


def _vgpu_summary(device: Json, card: Json) -> str | None:
    if device["mdevTypes"]:
        mdevs = counted(len(card.get("mdevs", ())), "mdev")
        return f"{counted(len(device['mdevTypes']), 'type')}, {mdevs}"
    has_vgpu = device["vgpuTypes"] or any("vgpuType" in each for each in card.get("vfs", ()))
    return f"{counted(len(device['vgpuTypes']), 'type')}, vendor VFIO" if has_vgpu else None
