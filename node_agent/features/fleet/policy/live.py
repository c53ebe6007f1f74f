"""Finds what prevents a live migration. Anything unknown counts as an obstacle."""

from collections.abc import Iterator

from node_agent.features.fleet import model
from node_agent.features.fleet.model import FleetHost, Instance
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy import versions
from node_agent.policy.catalogue import NVIDIA


def own_obstacles(guest: Instance, source: FleetHost) -> list[str]:
    """Return the obstacles of the guest and its source host, which no destination can remove."""
    if not guest.running:
        return ["it is shut off, so it is moved cold, with no downtime"]
    found = [need.obstacle for need in guest.needs if need.obstacle]
    found += (f"it holds {device}, which is not a GPU" for device in guest.other_devices)
    found += (f"nothing is known of its mdev {uuid}" for uuid in guest.unknown_devices)
    if guest.needs and source.permits_post_copy and not found:
        option = "live_migration_permit_post_copy"
        found.append(f"{source.name} has {option}, with which QEMU moves no device")
    return list(dict.fromkeys(found or host_obstacles(guest, source)))


def destination_obstacles(
    guest: Instance, source: FleetHost, destination: FleetHost
) -> Iterator[str]:
    yield from host_obstacles(guest, destination)
    if _has_older_hypervisor(destination, source) and not source.leaves_for_older_hypervisor:
        yield (
            f"Nova moves no guest live to an older hypervisor, and {source.name} has "
            f"{source.versions.qemu} while {destination.name} has {destination.versions.qemu}"
        )
    ours, theirs = source.versions.vgpu_manager, destination.versions.vgpu_manager
    # Two agents that publish no version are of an earlier release, and are taken to agree.
    if ours != theirs and has_nvidia_vgpu(guest):
        yield (
            f"NVIDIA needs the same vGPU Manager on both hosts, and {source.name} has "
            f"{ours or 'an unknown one'} while {destination.name} has {theirs or 'an unknown one'}"
        )
    kinds = {need.kind for need in guest.needs if need.kind.form != model.MDEV}
    offered = (
        slots for card in destination.cards or () if card.takes_guests for slots in card.slots
    )
    if any(each.kind in kinds and each.free and not each.live_migratable for each in offered):
        yield f"the devices of {destination.name} are not marked live_migratable"


def origin(guest: Instance, source: FleetHost) -> tuple[str | None, ...]:
    """Return all that `destination_obstacles` reads of the source."""
    hypervisor = None if source.leaves_for_older_hypervisor else source.versions.qemu
    return hypervisor, source.versions.vgpu_manager if guest.needs else None


def _has_older_hypervisor(host: FleetHost, source: FleetHost) -> bool:
    theirs, ours = host.versions.qemu, source.versions.qemu
    return bool(theirs and ours and theirs != ours and versions.is_older(theirs, ours))


def has_nvidia_vgpu(guest: Instance) -> bool:
    kinds = (need.kind for need in guest.needs)
    return any(
        k.form in (model.MDEV, model.VENDOR_VGPU) and k.card.startswith(NVIDIA) for k in kinds
    )


def host_obstacles(guest: Instance, host: FleetHost) -> Iterator[str]:
    forms = {need.kind.form for need in guest.needs}
    if forms and host.backend == CLOUD_HYPERVISOR:
        yield f"{host.name} runs Cloud Hypervisor, which moves no guest with a GPU live"
        return
    floors = versions.VGPU_MIGRATION if model.MDEV in forms else {}
    floors = floors | (versions.VFIO_MIGRATION if forms - {model.MDEV} else {})
    found = dict(zip(("libvirt", "QEMU", "kernel", "Nova"), host.versions, strict=False))
    for name, needed in floors.items():
        if not versions.numbers(version := found[name] or ""):
            hint = " ([nova] version is not set)" if name == "Nova" else ""
            yield f"it needs {name} {needed}, and the version on {host.name} is unknown{hint}"
        elif versions.is_older(version, needed):
            yield f"it needs {name} {needed}, and {host.name} has {version}"
