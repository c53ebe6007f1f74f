"""Reads the guests from libvirt's own files, for the time at boot before libvirt has started."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from node_agent.host.attributes import Attributes
from node_agent.host.libvirt import documents
from node_agent.host.sysroot import Sysroot
from node_agent.model.text import listed
from node_agent.model.virt import (
    QEMU,
    DomainCapabilities,
    Guest,
    LibvirtReading,
    LibvirtStatus,
    LibvirtView,
)

_USUAL_FOLDERS = (
    "etc/libvirt/qemu",
    *("etc/libvirt/ch", "var/lib/libvirt/ch"),
    # kolla-ansible's volume, under Docker and under Podman.
    "var/lib/docker/volumes/nova_libvirt_qemu/_data",
    "var/lib/containers/storage/volumes/nova_libvirt_qemu/_data",
)
_MAX_BYTES = 4 << 20
_SIGNS_OF_LIFE = ("libvirtd.pid", "virtqemud.pid", "virtchd.pid")


def has_libvirt_started(root: Sysroot) -> bool:
    """Whether a daemon runs, or has run since the boot. Guests outlive their daemon."""
    attributes = Attributes(root)
    return any(name in _SIGNS_OF_LIFE for name in attributes.names("run")) or any(
        attributes.names(f"run/libvirt/{driver}") for driver in ("qemu", "ch")
    )


def read(root: Sysroot, more_folders: Sequence[str], expected: Set[str]) -> LibvirtReading:
    """Return the defined guests, none of which runs.

    They are unknown without any folder, and if the folders lack one of the `expected` ids, which
    the last run knew. A folder that exists proves nothing, since libvirt may keep them elsewhere.
    """
    folders = [*_USUAL_FOLDERS, *(folder.strip("/") for folder in more_folders)]
    present = [folder for folder in folders if root.is_dir(folder)]
    if not present:
        return _unknown(f"there is no folder of them, such as /{folders[0]}", expected)
    guests: dict[str, Guest] = {}
    for folder in present:
        try:
            guests |= {guest.id: guest for guest in _guests_in(root, folder)}
        except (OSError, ValueError) as error:
            return _unknown(f"/{folder} cannot be read: {error}", expected)
    view = LibvirtView(QEMU, DomainCapabilities(None, None), guests=tuple(guests.values()))
    if lacking := sorted(expected - guests.keys()):
        cause = f"no folder defines {listed(lacking)}, which held a GPU before the boot"
        return replace(_unknown(cause, expected), view=view)
    return LibvirtReading(LibvirtStatus.NOT_STARTED, view)


def _guests_in(root: Sysroot, folder: str) -> Iterator[Guest]:
    for name in sorted(root.listdir(folder)):
        if name.endswith(".xml"):
            text = root.read(f"{folder}/{name}", _MAX_BYTES).decode()
            yield documents.parse_guest([text], running=False)


def _unknown(cause: str, expected: Set[str]) -> LibvirtReading:
    remedy = "If it keeps them elsewhere, name the folder in [libvirt] definition_folders"
    problem = f"libvirt has not started, and its guests are unknown: {cause}. {remedy}"
    return LibvirtReading(LibvirtStatus.UNREACHABLE, problem=problem, lacks_guests=bool(expected))
