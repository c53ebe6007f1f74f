"""Looks at the host's processes: their command lines, and the device nodes that they have open."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator

from node_agent.host import nvidia
from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.pci import PciAddress
from node_agent.model.usage import Holder, HolderKind

# A function's folders in sysfs that list device nodes, and where those nodes are.
_NODES = {"drm": "/dev/dri", "accel": "/dev/accel", "vfio-dev": "/dev/vfio/devices"}


def arguments_of(root: Sysroot, program: str) -> list[str] | None:
    """Return the arguments of a running program or script, or None if none can be seen."""
    return next((words for _, words in _running(root, program)), None)


def start_of(root: Sysroot, program: str) -> float | None:
    """Return the time at which a running program started, or None if none can be seen."""
    for pid, _ in _running(root, program):
        with contextlib.suppress(OSError, ValueError, IndexError):
            ticks = int(root.read(f"proc/{pid}/stat").rpartition(b")")[2].split()[19])
            uptime = float(root.read("proc/uptime").split()[0])
            return time.time() - uptime + ticks / os.sysconf("SC_CLK_TCK")
    return None


def _running(root: Sysroot, program: str) -> Iterator[tuple[str, list[str]]]:
    for pid in _pids(root):
        with contextlib.suppress(OSError):
            words = root.read(f"proc/{pid}/cmdline").decode(errors="replace").split("\0")
            if any(word.rpartition("/")[2] == program for word in words[:2]):
                yield pid, words


def with_open(
    root: Sysroot, functions: Collection[PciAddress], among: list[str] | None = None
) -> list[Holder]:
    """Return the visible processes that have a device node of these functions open or mapped."""
    nodes = {node for function in functions for node in _device_nodes(root, function)}
    if among is None:
        among = _pids(root) if nodes else []
    return [
        Holder(HolderKind.PROCESS, pid, Attributes(root).line(f"proc/{pid}/comm") or "")
        for pid in among
        if not nodes.isdisjoint(_files_of(root, pid))
    ]


def by_card(root: Sysroot, cards: Collection[PciAddress]) -> list[tuple[PciAddress, list[Holder]]]:
    """Return the same for each of several cards, looking at most processes only once."""
    pids = [each.id for each in with_open(root, cards)]
    return [(card, with_open(root, [card], pids)) for card in cards]


def _pids(root: Sysroot) -> list[str]:
    return sorted(filter(str.isdecimal, Attributes(root).names("proc")), key=int)


def _device_nodes(root: Sysroot, function: PciAddress) -> Iterator[str]:
    attributes, path = Attributes(root), f"{PCI_DEVICES}/{function}"
    for folder, place in _NODES.items():
        yield from (f"{place}/{name}" for name in attributes.names(f"{path}/{folder}"))
    for card in attributes.names(f"{path}/sound"):
        yield from (f"/dev/snd/{name}" for name in attributes.names(f"{path}/sound/{card}"))
    if (group := attributes.link_number(f"{path}/iommu_group")) is not None:
        yield f"/dev/vfio/{group}"
    if (minor := nvidia.device_minor(attributes.root, function)) is not None:
        yield f"/dev/nvidia{minor}"


def _files_of(root: Sysroot, pid: str) -> Iterator[str]:
    """Yield what a process has open, and what it has mapped, which keeps a device open too."""
    for folder in (f"proc/{pid}/fd", f"proc/{pid}/map_files"):
        with contextlib.suppress(OSError):  # It has ended, or is not ours to look at.
            for name in root.listdir(folder):
                with contextlib.suppress(OSError):
                    yield root.readlink(f"{folder}/{name}").removesuffix(" (deleted)")
