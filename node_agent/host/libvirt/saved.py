"""Reads the guests from libvirt's own files, for the time at boot before libvirt has started."""

from node_agent.host.attributes import Attributes
from node_agent.host.libvirt import documents
from node_agent.host.sysroot import Sysroot
from node_agent.model.virt import (
    QEMU,
    DomainCapabilities,
    LibvirtReading,
    LibvirtStatus,
    LibvirtView,
)

_DEFINITIONS = "etc/libvirt/qemu"
_MAX_BYTES = 4 << 20
_SIGNS_OF_LIFE = ("libvirtd.pid", "virtqemud.pid", "virtchd.pid")


def has_libvirt_started(root: Sysroot) -> bool:
    """Whether a daemon runs, or has run since the boot. Guests outlive their daemon."""
    attributes = Attributes(root)
    return any(name in _SIGNS_OF_LIFE for name in attributes.names("run")) or any(
        attributes.names(f"run/libvirt/{driver}") for driver in ("qemu", "ch")
    )


def read(root: Sysroot) -> LibvirtReading:
    """Return the defined guests, none of which runs. Without their folder they are unknown."""
    try:
        names = sorted(name for name in root.listdir(_DEFINITIONS) if name.endswith(".xml"))
        texts = (root.read(f"{_DEFINITIONS}/{name}", _MAX_BYTES).decode() for name in names)
        guests = tuple(documents.parse_guest([text], running=False) for text in texts)
    except (OSError, ValueError) as error:
        problem = f"libvirt has not started, and its guests in /{_DEFINITIONS} are unknown: {error}"
        return LibvirtReading(LibvirtStatus.UNREACHABLE, problem=problem)
    view = LibvirtView(QEMU, DomainCapabilities(None, None), guests=guests)
    return LibvirtReading(LibvirtStatus.NOT_STARTED, view)
