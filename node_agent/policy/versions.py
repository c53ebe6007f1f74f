"""Which releases can do what."""

from node_agent.model.virt import CLOUD_HYPERVISOR, QEMU, LibvirtView

NOVA_VGPU_MIGRATION = (2024, 1)
"""Also the first with max_instances."""
NOVA_VFIO_VARIANTS = (2025, 1)
"""The first with the managed and live_migratable tags."""

_VFIO_MIGRATION = {"libvirt": "10.0.0", "QEMU": "8.2.2"}


def lacks_for_vfio_migration(backend: str | None, view: LibvirtView | None) -> str | None:
    """None also when the versions are unknown."""
    if backend == CLOUD_HYPERVISOR:
        return "QEMU, and this host runs Cloud Hypervisor"
    if view is None or view.backend != QEMU:
        return None
    found = {"libvirt": view.version, "QEMU": view.hypervisor_version}
    for name, needed in _VFIO_MIGRATION.items():
        if (version := found[name]) and _numbers(version) < _numbers(needed):
            return f"{name} {needed}, and this host has {version}"
    return None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
