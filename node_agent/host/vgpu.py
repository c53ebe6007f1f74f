"""Reads a function's vGPUs: mdev types and mdevs, or NVIDIA's vendor VFIO files."""

import re
from collections.abc import Iterable

from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES
from node_agent.model.gpu import Function, Mdev, MdevType, VendorVfio, VgpuType
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line

MDEV_TYPES = "mdev_supported_types"
VENDOR_VFIO = "nvidia"
VFIO_DEVICE = "vfio-dev"
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_MAX_INSTANCES = re.compile(r"\bmax_instances?\s*[=:]\s*([0-9]{1,9})\b")
_FRAMEBUFFER = re.compile(r"\bframebuffer\s*[=:]\s*([0-9]{1,9})\s*([MG])")
_VGPU_TYPE = re.compile(r"([0-9]{1,9})\s*:\s*(\S.*)")


def read_available(attributes: Attributes, path: str) -> dict[str, int | None]:
    folder = f"{path}/{MDEV_TYPES}"
    available = {}
    for name in sorted(attributes.names(folder)):
        if name.isprintable():
            available[name] = attributes.count(f"{folder}/{name}/available_instances", True)
        else:
            attributes.warn(f"{folder}/{name}", "is not the name of an mdev type")
    return available


def read_mdev_types(attributes: Attributes, functions: Iterable[Function]) -> tuple[MdevType, ...]:
    """Return a card's mdev types. Its VFs describe a type alike, so one clean read is enough."""
    kinds: dict[str, MdevType] = {}
    complete = set()
    for function in functions:
        for name in function.mdev_available:
            if name not in complete:
                warnings = len(attributes.warnings)
                path = f"{PCI_DEVICES}/{function.address}/{MDEV_TYPES}/{name}"
                kinds[name] = _read_mdev_type(attributes, path, name)
                if len(attributes.warnings) == warnings:
                    complete.add(name)
    return tuple(kinds[name] for name in sorted(kinds))


def _read_mdev_type(attributes: Attributes, path: str, name: str) -> MdevType:
    text = attributes.text(f"{path}/description") or ""
    limit, memory = _MAX_INSTANCES.search(text), _FRAMEBUFFER.search(text)
    return MdevType(
        name,
        description=attributes.line(f"{path}/name") or one_line(text, 200) or None,
        max_instances=int(limit[1]) if limit else None,
        framebuffer_mib=int(memory[1]) * (1024 if memory[2] == "G" else 1) if memory else None,
    )


def read_mdevs(
    attributes: Attributes, path: str, parent: PciAddress, entries: Iterable[str]
) -> tuple[Mdev, ...]:
    mdevs = []
    for uuid in sorted(name for name in entries if len(name) == 36 and UUID.fullmatch(name)):
        warnings = len(attributes.warnings)
        mdev = Mdev(
            uuid,
            attributes.link_name(f"{path}/{uuid}/mdev_type", required=True),
            parent,
            attributes.link_number(f"{path}/{uuid}/iommu_group"),
            min(attributes.names(f"{path}/{uuid}/{VFIO_DEVICE}"), default=None),
        )
        if mdev.type or attributes.root.is_dir(f"{path}/{uuid}"):
            mdevs.append(mdev)
        else:  # It was removed during the scan.
            del attributes.warnings[warnings:]
    return tuple(mdevs)


def read_vendor_vfio(attributes: Attributes, path: str) -> VendorVfio | None:
    folder = f"{path}/{VENDOR_VFIO}"
    listing = attributes.text(f"{folder}/creatable_vgpu_types")
    current = attributes.count(f"{folder}/current_vgpu_type")
    if listing is None and current is None:
        return None
    creatable, garbled = [], []
    for line in map(str.strip, (listing or "").splitlines()):
        if found := _VGPU_TYPE.fullmatch(line):
            creatable.append(VgpuType(int(found[1]), one_line(found[2], 200)))
        elif line and not line.startswith("ID"):
            garbled.append(line)
    if garbled:
        attributes.warn(f"{folder}/creatable_vgpu_types", f"is garbled at {garbled[0][:40]!r}")
    return VendorVfio(tuple(creatable), current)
