"""Reads mdevctl's persistent mdev definitions."""

import contextlib
import json

from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.sysroot import Sysroot
from node_agent.host.vgpu import UUID
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line

DEFINITIONS = "etc/mdevctl.d"


def read_definitions(root: Sysroot) -> tuple[Mdev, ...]:
    attributes = Attributes(root)
    definitions: list[Mdev] = []
    for name in sorted(attributes.names(DEFINITIONS)):
        if parent := parse_address(name):  # The folder also holds scripts and non-PCI parents.
            uuids = filter(UUID.fullmatch, attributes.names(f"{DEFINITIONS}/{name}"))
            definitions += (_read(attributes, parent, name, uuid) for uuid in sorted(uuids))
    return tuple(definitions)


def render(mdev: Mdev) -> bytes:
    """Return a definition with only what the agent reads, and none of its free-form attributes."""
    start = "auto" if mdev.autostart else "manual"
    return json.dumps({"mdev_type": mdev.type, "start": start}).encode()


def _read(attributes: Attributes, parent: PciAddress, folder: str, uuid: str) -> Mdev:
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        stored = json.loads(attributes.raw(f"{DEFINITIONS}/{folder}/{uuid}") or b"")
        kind = one_line(stored.get("mdev_type") or "", 200) or None
        return Mdev(uuid, kind, parent, autostart=stored.get("start") == "auto")
    return Mdev(uuid, None, parent)
