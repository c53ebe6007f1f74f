"""Reads what NVIDIA's driver shows of a GPU under /proc, without opening the GPU."""

import re

from node_agent.host.attributes import Attributes
from node_agent.model.pci import PciAddress

GPUS = "proc/driver/nvidia/gpus"

_CAPABILITIES = "proc/driver/nvidia/capabilities"
_MINOR = re.compile(r"^Device Minor:\s*([0-9]{1,4})\s*$", re.MULTILINE)


def device_minor(attributes: Attributes, gpu: PciAddress) -> int | None:
    """Return the N of the GPU's /dev/nvidiaN, or None if the driver does not have the GPU."""
    found = _MINOR.search(attributes.text(f"{GPUS}/{gpu}/information") or "")
    return int(found[1]) if found else None


def count_gpu_instances(attributes: Attributes, gpu: PciAddress) -> int | None:
    """Return how many MIG instances the GPU has, or None if the driver lists none."""
    if (minor := device_minor(attributes, gpu)) is None:
        return None
    names = attributes.names(f"{_CAPABILITIES}/gpu{minor}/mig")
    return sum(name.startswith("gi") for name in names) or None
