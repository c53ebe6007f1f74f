"""Reads what NVIDIA's driver shows of a GPU under /proc, without opening the GPU."""

import re
from collections.abc import Iterator

from node_agent.host import timeouts
from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress

GPUS = "proc/driver/nvidia/gpus"

_CAPABILITIES = "proc/driver/nvidia/capabilities"
_MINOR = re.compile(r"^Device Minor:\s*([0-9]{1,3})\s*$", re.MULTILINE)
_CAPABILITY_MINOR = re.compile(r"^DeviceFileMinor:\s*([0-9]{1,6})\s*$", re.MULTILINE)
# The driver shows question marks until it has initialised the card.
_UUID = re.compile(r"^GPU UUID:\s*(GPU-[0-9a-f-]{1,64})\s*$", re.MULTILINE)
_FIRMWARE = re.compile(r"^Video BIOS:\s*([0-9A-Fa-f.]{1,32})\s*$", re.MULTILINE)


def uuid_and_firmware(root: Sysroot, gpu: PciAddress) -> tuple[str | None, str | None]:
    text = _information(root, gpu)
    uuid, firmware = _UUID.search(text), _FIRMWARE.search(text)
    return uuid[1] if uuid else None, firmware[1].upper() if firmware else None


def device_minor(root: Sysroot, gpu: PciAddress) -> int | None:
    """Return the N of the GPU's /dev/nvidiaN, or None if the driver does not tell."""
    found = _MINOR.search(_information(root, gpu))
    return int(found[1]) if found else None


def visible_name(root: Sysroot, gpu: PciAddress) -> str:
    """Return the UUID, or else the bus id. An index could shift onto another tenant's GPU."""
    found = _UUID.search(_information(root, gpu))
    return found[1] if found else f"{gpu.domain:08x}:{str(gpu).partition(':')[2]}"


def addresses_by_uuid(root: Sysroot) -> dict[str, PciAddress]:
    gpus = filter(None, map(parse_address, Attributes(root).names(GPUS)))
    return {found[1]: gpu for gpu in gpus if (found := _UUID.search(_information(root, gpu)))}


def count_gpu_instances(root: Sysroot, gpu: PciAddress) -> int | None:
    """Return how many MIG instances the GPU has, or None if the driver lists none."""
    if (minor := device_minor(root, gpu)) is None:
        return None
    names = Attributes(root).names(f"{_CAPABILITIES}/gpu{minor}/mig")
    return sum(name.startswith("gi") for name in names) or None


def instance_nodes(root: Sysroot, minor: int) -> Iterator[str]:
    """Yield the device nodes through which a process gets at the GPU's MIG instances."""
    attributes = Attributes(root)
    folder = f"{_CAPABILITIES}/gpu{minor}/mig"
    for instance in attributes.names(folder):
        if found := _CAPABILITY_MINOR.search(attributes.text(f"{folder}/{instance}/access") or ""):
            yield f"/dev/nvidia-caps/nvidia-cap{found[1]}"


def excerpt(root: Sysroot, gpu: PciAddress, firmware: str | None) -> dict[str, bytes | None]:
    """Return the files for a capture, with None for a folder: the firmware and MIG's instances."""
    minor, found = device_minor(root, gpu), dict[str, bytes | None]()
    fields = {"Video BIOS": firmware, "Device Minor": minor}
    if text := "".join(
        f"{key}: \t {value}\n" for key, value in fields.items() if value is not None
    ):
        found[f"{GPUS}/{gpu}/information"] = text.encode()
    folder = f"{_CAPABILITIES}/gpu{minor}/mig"
    return found | dict.fromkeys(f"{folder}/{name}" for name in Attributes(root).names(folder))


def _information(root: Sysroot, gpu: PciAddress) -> str:
    path = f"{GPUS}/{gpu}/information"
    try:
        # The key is not the scan's, for a driver that hangs says nothing about the card's sysfs.
        return timeouts.read((root.origin, path), lambda: Attributes(root).text(path)) or ""
    except TimeoutError:
        return ""
