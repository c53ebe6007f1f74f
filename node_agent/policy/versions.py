"""Which releases can do what."""

import re

from node_agent.model.virt import CLOUD_HYPERVISOR, QEMU, LibvirtView

NOVA_VGPU_MIGRATION = (2024, 1)
"""The first Nova that can live-migrate vGPUs, and the first with max_instances."""
NOVA_VFIO_VARIANTS = (2025, 1)
"""The first Nova with the managed and live_migratable tags."""
NOVA_ALIAS_CHECKS = (2025, 1)
"""The Nova whose later updates first check the aliases at start-up."""
NOVA_ONE_TIME_USE = (2025, 2)
LIBVIRT_VFIO_VARIANTS = "10.0.0"
"""The first libvirt that leaves a managed device on a VFIO variant driver."""

VGPU_MIGRATION = {"libvirt": "8.6.0", "QEMU": "8.1.0", "kernel": "5.18", "Nova": "2024.1"}
VFIO_MIGRATION = {"libvirt": "10.0.0", "QEMU": "8.2.2", "Nova": "2025.1"}


def lacks_for_vfio_migration(backend: str | None, view: LibvirtView | None) -> str | None:
    """Say what the host lacks to live-migrate VFIO devices. Unknown versions lack nothing."""
    if backend == CLOUD_HYPERVISOR:
        return "QEMU, and this host runs Cloud Hypervisor"
    if view is None or view.backend != QEMU:
        return None
    found = {"libvirt": view.version, "QEMU": view.hypervisor_version}
    for name, version in found.items():
        if version and is_older(version, VFIO_MIGRATION[name]):
            return f"{name} {VFIO_MIGRATION[name]}, and this host has {version}"
    return None


def numbers(version: str) -> list[int]:
    """Return the leading numbers of a version, such as [6, 12, 9] for 6.12.9-cloud-amd64."""
    found = re.match(r"[0-9]{1,9}(\.[0-9]{1,9})*", version)
    return [int(part) for part in found[0].split(".")] if found else []


def is_older(version: str, other: str) -> bool:
    return [*numbers(version), 0, 0, 0][:3] < [*numbers(other), 0, 0, 0][:3]
