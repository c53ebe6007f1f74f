"""Finds in the kernel log what the platform has refused a card, which sysfs does not show."""

from dataclasses import replace

from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import Sysroot
from node_agent.model.host import Host
from node_agent.model.signals import Logged

UNSAFE_INTERRUPTS = "allow_unsafe_interrupts"
PARAMETER_FOLDERS = ("sys/module/vfio_iommu_type1/parameters", "sys/module/iommufd/parameters")


def add_to(host: Host, root: Sysroot) -> Host:
    entries = host.signals.log.entries if host.signals.log else ()
    was_refused = any(entry.kind is Logged.NO_INTERRUPT_REMAPPING for entry in entries)
    cards = (entry.device for entry in entries if entry.kind is Logged.NO_ROOM_FOR_VFS)
    return replace(
        host,
        lacks_interrupt_remapping=was_refused and not _allows_unsafe_interrupts(root),
        no_room_for_vfs=frozenset(filter(None, cards)),
    )


def _allows_unsafe_interrupts(root: Sysroot) -> bool:
    paths = (f"{folder}/{UNSAFE_INTERRUPTS}" for folder in PARAMETER_FOLDERS)
    return any(Attributes(root).raw(path) == b"Y" for path in paths)
