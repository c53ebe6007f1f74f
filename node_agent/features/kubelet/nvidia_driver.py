"""Finds a GPU's name for NVIDIA's container runtime, without opening the GPU."""

import re

from node_agent.host import timeouts
from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress

_UUID = re.compile(r"^GPU UUID:\s*(GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\s*$", re.M)


def visible_name(root: Sysroot, gpu: PciAddress) -> str:
    """Return the UUID, or else the bus id. An index could shift onto another tenant's GPU."""
    path = f"proc/driver/nvidia/gpus/{gpu}/information"
    try:
        text = timeouts.read((root.origin, gpu), lambda: Attributes(root).text(path))
    except TimeoutError:
        text = None
    # The driver shows question marks until it has initialised the card.
    found = _UUID.search(text or "")
    return found[1] if found else f"{gpu.domain:08x}:{str(gpu).partition(':')[2]}"
