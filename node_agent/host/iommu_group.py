"""Reads what the agent must know about a function before it binds that function to VFIO."""

import contextlib
import fnmatch

from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.host.vgpu import UUID
from node_agent.model.binding import Member
from node_agent.model.pci import PciAddress

VFIO_PCI = "vfio-pci"

_ALIASES_LIMIT = 16 << 20


def read_member(root: Sysroot, address: PciAddress) -> Member:
    attributes, path = Attributes(root), f"{PCI_DEVICES}/{address}"
    names, override = attributes.names(path), attributes.line(f"{path}/driver_override")
    return Member(
        address,
        attributes.pci_class(f"{path}/class"),
        attributes.link_name(f"{path}/driver"),
        override=None if override == "(null)" else override,
        is_console=attributes.count(f"{path}/boot_vga") == 1,
        vfs=sum(name.startswith("virtfn") for name in names),
        mdevs=sum(bool(UUID.fullmatch(name)) for name in names),
        modalias=attributes.line(f"{path}/modalias"),
    )


def vfio_driver(root: Sysroot, kernel: str | None, member: Member) -> str:
    """Return the variant driver with the most specific alias, as libvirt does, or else vfio-pci."""
    text = ""
    for folder in ("usr/lib/modules", "lib/modules"):
        with contextlib.suppress(OSError):
            path = f"{folder}/{kernel}/modules.alias"
            text = text or root.read(path, _ALIASES_LIMIT).decode(errors="replace")
    aliases = (line.split() for line in text.splitlines() if line.startswith("alias vfio_pci:"))
    matching = [
        (words[1].count("*"), words[2])
        for words in aliases
        if len(words) == 3 and fnmatch.fnmatchcase(f"vfio_{member.modalias}", words[1])
    ]
    module = min(matching, default=(0, VFIO_PCI))[1]
    return VFIO_PCI if module == "vfio_pci" else module
