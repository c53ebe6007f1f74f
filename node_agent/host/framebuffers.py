"""Finds in /proc/iomem where the firmware's framebuffer has part of a card's memory."""

import contextlib
import re

from node_agent.host.attributes import parse_address
from node_agent.host.sysroot import ATTRIBUTE_LIMIT, Sysroot
from node_agent.model.pci import PciAddress

IOMEM = "proc/iomem"

_MOST_BYTES = 1 << 20
_LINE = re.compile(r"^( *)[0-9a-f]+-[0-9a-f]+ : (\S+)", re.MULTILINE)
_FRAMEBUFFER = re.compile(r"BOOTFB|efifb|vesafb|simplefb|simpledrm\S*|\w+-framebuffer\S*")


def read(root: Sysroot) -> dict[PciAddress, str]:
    """Return the framebuffer's name by card. The nesting tells, even where addresses are hidden."""
    raw = b""
    with contextlib.suppress(OSError):
        # The kernel gives this file a page at a time.
        while len(raw) < _MOST_BYTES and (page := root.read(IOMEM, ATTRIBUTE_LIMIT, len(raw))):
            raw += page
    found: dict[PciAddress, str] = {}
    card, depth = None, 0
    for indent, name in _LINE.findall(raw.decode(errors="replace")):
        if card and len(indent) > depth and not parse_address(name):
            if _FRAMEBUFFER.fullmatch(name):
                found.setdefault(card, name[:40])
        else:
            card, depth = parse_address(name), len(indent)
    return found


def excerpt(root: Sysroot) -> bytes:
    """Return a file that `read` finds the same in, without the host's memory layout."""
    return "".join(f"0-0 : {card}\n  0-0 : {name}\n" for card, name in read(root).items()).encode()
