"""Looks at the host's processes: their command lines, and the device nodes that they have open."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping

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


def is_seen_to_be_stopped(root: Sysroot, program: str) -> bool:
    """Whether all of the host's processes can be seen, and the program is not among them.

    A pod sees only its own, and a confined unit only those that it may trace. Neither then sees
    the kernel's first thread, nor the host's systemd.
    """
    attributes = Attributes(root)
    sees_all = (
        attributes.line("proc/2/comm") == "kthreadd" or attributes.line("proc/1/comm") == "systemd"
    )
    return sees_all and not any(_running(root, program))


def _running(root: Sysroot, program: str) -> Iterator[tuple[str, list[str]]]:
    for pid in _pids(root):
        with contextlib.suppress(OSError):
            words = root.read(f"proc/{pid}/cmdline").decode(errors="replace").split("\0")
            if program in _program_names(words):
                yield pid, words


def _program_names(words: list[str]) -> list[str]:
    """Return the names of the program, and of the script if it is an interpreter."""
    # A process that has set its own title has all of it in one word, as `name: worker`.
    first = words[0].partition(" ")[0].rstrip(":").rpartition("/")[2]
    scripts = [word for word in words[1:] if not word.startswith("-")][:1]
    return [first, *(script.rpartition("/")[2] for script in scripts)]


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


def by_card(
    root: Sysroot, functions: Mapping[PciAddress, Collection[PciAddress]]
) -> dict[PciAddress, tuple[Holder, ...]]:
    """Return the same for the functions of several cards, looking at most processes only once."""
    all_functions = {function for of_card in functions.values() for function in of_card}
    pids = [process.id for process in with_open(root, all_functions)]
    return {
        card: tuple(with_open(root, of_card, pids) if pids else ())
        for card, of_card in functions.items()
    }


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
        yield from nvidia.instance_nodes(root, minor)


def _files_of(root: Sysroot, pid: str) -> Iterator[str]:
    """Yield what a process has open, and what it has mapped, which keeps a device open too."""
    for folder in (f"proc/{pid}/fd", f"proc/{pid}/map_files"):
        with contextlib.suppress(OSError):  # It has ended, or is not ours to look at.
            for name in root.listdir(folder):
                with contextlib.suppress(OSError):
                    yield root.readlink(f"{folder}/{name}").removesuffix(" (deleted)")
