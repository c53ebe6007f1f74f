"""Reads mdevctl's persistent mdev definitions."""

from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.sysroot import Sysroot
from node_agent.host.vgpu import UUID
from node_agent.model.gpu import Mdev

DEFINITIONS = "etc/mdevctl.d"


def read_definitions(root: Sysroot) -> tuple[Mdev, ...]:
    attributes = Attributes(root)
    definitions: list[Mdev] = []
    for name in sorted(attributes.names(DEFINITIONS)):
        if parent := parse_address(name):  # The folder also holds scripts and non-PCI parents.
            uuids = filter(UUID.fullmatch, attributes.names(f"{DEFINITIONS}/{name}"))
            definitions += (Mdev(uuid, None, parent) for uuid in sorted(uuids))
    return tuple(definitions)
