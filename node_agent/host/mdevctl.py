"""The mdevs that mdevctl has been told to keep."""

import contextlib

from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import Sysroot
from node_agent.host.vgpu import UUID
from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress

DEFINITIONS = "etc/mdevctl.d"


def read_definitions(root: Sysroot) -> tuple[Mdev, ...]:
    attributes = Attributes(root)
    definitions: list[Mdev] = []
    for name in sorted(attributes.names(DEFINITIONS)):
        with contextlib.suppress(ValueError):  # Scripts, and parents that are no PCI device.
            parent = PciAddress.parse(name)
            uuids = filter(UUID.fullmatch, attributes.names(f"{DEFINITIONS}/{name}"))
            definitions += (Mdev(uuid, None, parent) for uuid in sorted(uuids))
    return tuple(definitions)
