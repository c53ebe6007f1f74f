"""Finds what NVIDIA's driver calls a GPU, without opening the GPU."""

import re

from node_agent.host import timeouts
from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress

_UUID = re.compile(r"^GPU UUID:\s*(GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\s*$", re.M)
_MINOR = re.compile(r"^Device Minor:\s*([0-9]{1,3})\s*$", re.M)


def visible_name(root: Sysroot, gpu: PciAddress) -> str:
    """Return the UUID, or else the bus id. An index could shift onto another tenant's GPU."""
    # The driver shows question marks until it has initialised the card.
    found = _UUID.search(_information(root, gpu))
    return found[1] if found else f"{gpu.domain:08x}:{str(gpu).partition(':')[2]}"


def minor(root: Sysroot, gpu: PciAddress) -> int | None:
    """Return the N of the GPU's /dev/nvidiaN, or None if the driver does not tell."""
    found = _MINOR.search(_information(root, gpu))
    return int(found[1]) if found else None


def _information(root: Sysroot, gpu: PciAddress) -> str:
    path = f"proc/driver/nvidia/gpus/{gpu}/information"
    try:
        # The key is not the scan's, for a driver that hangs says nothing about the card's sysfs.
        return timeouts.read((root.origin, path), lambda: Attributes(root).text(path)) or ""
    except TimeoutError:
        return ""
