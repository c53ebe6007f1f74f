"""Scans sysfs for GPUs: all of it, or only the cards that events have named."""

import functools
import itertools
import re
from collections.abc import Iterable, Set
from dataclasses import replace
from typing import NamedTuple

from node_agent.host import framebuffers, timeouts
from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.card import read_card
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.errors import BadInput
from node_agent.model.gpu import Gpu
from node_agent.model.host import Hardware, NumaNode
from node_agent.model.pci import PciAddress, PciId
from node_agent.policy.classify import GpuRules

NUMA_NODES = "sys/devices/system/node"
KERNEL_RELEASE = "proc/sys/kernel/osrelease"
BOOT_ID = "proc/sys/kernel/random/boot_id"
MDEV_PARENTS = "sys/class/mdev_bus"
VFIO_NODES = "dev/vfio"
VGPU_MANAGER = "sys/module/nvidia_vgpu_vfio"

ALL_BUSES = ("",)
"""The start of every function's name."""


class _UnidentifiedError(Exception):
    """A function may be a GPU, but its class or ids are unreadable, or reading it hangs."""


class _Found(NamedTuple):
    """What one function's folder has turned out to be."""

    gpu: Gpu | None
    warnings: tuple[str, ...]
    is_unidentified: bool = False


def list_functions(root: Sysroot) -> list[str]:
    try:
        return sorted(root.listdir(PCI_DEVICES))
    except OSError as error:
        raise BadInput(
            "SysfsUnreadable",
            f"Cannot list {PCI_DEVICES} under {root.origin}: {error.strerror}",
            "Check that sysfs is mounted, or that the sysroot holds sys/.",
        ) from None


def scan(root: Sysroot, rules: GpuRules, buses: tuple[str, ...] = ALL_BUSES) -> Hardware:
    """Find the GPUs on these buses, and read what the host has besides its cards."""
    gpus = []
    unidentified = set()
    function_warnings = {}
    names = list_functions(root)
    vfs: set[str] = set()
    for name in (each for each in names if each.startswith(buses)):
        if name in vfs:  # It has been read with its card.
            continue
        gpu, warnings, is_unidentified = _read_function(root, name, rules)
        if warnings:
            function_warnings[name] = warnings
        if is_unidentified:
            unidentified.add(PciAddress.parse(name))
        if gpu:
            gpus.append(gpu)
            vfs.update(str(vf.address) for vf in gpu.vfs)
    attributes = Attributes(root)
    return Hardware(
        gpus=tuple(sorted(gpus, key=lambda gpu: gpu.address)),
        numa_nodes=_read_numa_nodes(attributes),
        kernel=attributes.line(KERNEL_RELEASE),
        addresses=_addresses(tuple(names)),
        mdev_parents=attributes.addresses(MDEV_PARENTS),
        vfio_nodes=_read_vfio_nodes(attributes),
        unidentified=frozenset(unidentified),
        framebuffers=framebuffers.read(root) if gpus or buses != ALL_BUSES else {},
        function_warnings=function_warnings,
        other_warnings=tuple(attributes.warnings),
        has_vgpu_manager=root.is_dir(VGPU_MANAGER),
    )


def buses_of(functions: Iterable[PciAddress]) -> tuple[str, ...]:
    """Return each bus as the start of its functions' names. A card has a bus to itself."""
    return tuple({str(function).rpartition(":")[0] + ":" for function in functions})


def buses_concerned(last: Hardware, functions: Set[PciAddress]) -> tuple[str, ...]:
    """Return the buses of these functions, and those of the cards that one of them belongs to.

    A card shows its VFs, the error counts of its ports and the drivers in its IOMMU group.
    """
    names = set(map(str, functions))

    def shows_any(gpu: Gpu) -> bool:
        # Only the last VFs of a card can lie beyond its own bus.
        far_vfs = gpu.vfs if gpu.vfs and gpu.vfs[-1].address.bus != gpu.address.bus else ()
        parts = [vf.address for vf in far_vfs] + [member.address for member in gpu.group_members]
        return not (functions.isdisjoint(parts) and names.isdisjoint(gpu.upstream))

    return buses_of([*functions, *(gpu.address for gpu in last.gpus if shows_any(gpu))])


def scan_buses(
    root: Sysroot, rules: GpuRules, last: Hardware, buses: tuple[str, ...]
) -> Hardware | None:
    """Return the last scan with these buses read anew, or None if more could have changed."""

    def is_read(function: object) -> bool:
        return str(function).startswith(buses)

    fresh = scan(root, rules, buses)
    kept = {gpu.address: gpu for gpu in last.gpus if not is_read(gpu.address)}
    touched = [*fresh.gpus, *(gpu for gpu in last.gpus if is_read(gpu.address))]
    # Any other device that has come or gone could be in the IOMMU group of another card.
    card_buses = buses_of(gpu.address for gpu in touched)
    if not all(str(each).startswith(card_buses) for each in fresh.addresses ^ last.addresses):
        return None
    if any(member.address in kept for gpu in touched for member in gpu.group_members):
        return None
    gpus = sorted((*kept.values(), *fresh.gpus), key=lambda gpu: gpu.address)
    warnings = {name: each for name, each in last.function_warnings.items() if not is_read(name)}
    return replace(
        fresh,
        gpus=tuple(gpus),
        unidentified=fresh.unidentified.union(itertools.filterfalse(is_read, last.unidentified)),
        framebuffers=fresh.framebuffers if gpus else {},
        function_warnings={**warnings, **fresh.function_warnings},
    )


def read_cards_again(root: Sysroot, hardware: Hardware) -> Hardware:
    """Read the known GPUs once more, as after a change to them, and nothing else on the bus."""

    def again(gpu: Gpu) -> Gpu:
        try:
            return _read_with_timeout(Attributes(root), gpu.address, gpu.id)
        except _UnidentifiedError:
            return replace(gpu, complete=False)

    return replace(hardware, gpus=tuple(map(again, hardware.gpus)))


@functools.lru_cache(maxsize=1)  # Most events add no function, and a host can have a thousand.
def _addresses(names: tuple[str, ...]) -> frozenset[PciAddress]:
    return frozenset(filter(None, map(parse_address, names)))


def _read_function(root: Sysroot, name: str, rules: GpuRules) -> _Found:
    path = f"{PCI_DEVICES}/{name}"
    attributes = Attributes(root)
    try:
        gpu = _read_if_gpu(attributes, name, rules)
        if gpu is None:
            return _Found(None, tuple(attributes.warnings))
    except _UnidentifiedError:
        gpu = None
    if not root.is_dir(path):
        attributes.warnings.clear()
        attributes.warn(path, "vanished during the scan")
        return _Found(None, tuple(attributes.warnings))
    is_unidentified = gpu is None and _address(attributes, name) is not None
    return _Found(gpu, tuple(attributes.warnings), is_unidentified)


def _read_if_gpu(attributes: Attributes, name: str, rules: GpuRules) -> Gpu | None:
    path = f"{PCI_DEVICES}/{name}"
    pci_class = attributes.pci_class(f"{path}/class")
    described = name in rules.described
    if pci_class is not None and not (described or rules.could_be_gpu(pci_class)):
        return None
    if _is_virtual_function(attributes.root, path):
        return None
    if pci_class is None:
        raise _UnidentifiedError
    vendor = attributes.pci_id(f"{path}/vendor", required=True)
    product = attributes.pci_id(f"{path}/device", required=True)
    if vendor is None or product is None:
        raise _UnidentifiedError
    pci_id = PciId(vendor, product)
    is_gpu = rules.is_gpu(pci_id, pci_class) or (
        described and rules.may_be_described(pci_id, pci_class)
    )
    address = _address(attributes, name) if is_gpu else None
    return _read_with_timeout(attributes, address, pci_id) if address else None


def _read_with_timeout(attributes: Attributes, address: PciAddress, pci_id: PciId) -> Gpu:
    """Read a card with a timeout. Unlike its class and ids, these reads can reach the hardware."""
    own = Attributes(attributes.root)
    try:
        gpu = timeouts.read((own.root.origin, address), lambda: read_card(own, address, pci_id))
    except TimeoutError:
        problem = f"gives no answer within {timeouts.SECONDS:g} s"
        attributes.warn(f"{PCI_DEVICES}/{address}", problem)
        raise _UnidentifiedError from None
    attributes.warnings += own.warnings
    return gpu


def _is_virtual_function(root: Sysroot, path: str) -> bool:
    try:
        root.readlink(f"{path}/physfn")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    except OSError:
        pass  # The link exists, but copying the tree has turned it into a file or a folder.
    return True


def _address(attributes: Attributes, name: str) -> PciAddress | None:
    address = parse_address(name)
    if address is None:
        attributes.warn(f"{PCI_DEVICES}/{name}", "is not named by a PCI address")
    return address


def _read_vfio_nodes(attributes: Attributes) -> frozenset[str]:
    devices = (f"devices/{name}" for name in attributes.names(f"{VFIO_NODES}/devices"))
    return frozenset((*attributes.names(VFIO_NODES), *devices))


def read_boot_id(root: Sysroot) -> str | None:
    return Attributes(root).line(BOOT_ID)


def numa_node_ids(attributes: Attributes) -> list[int]:
    names = (re.fullmatch(r"node([0-9]{1,4})", name) for name in attributes.names(NUMA_NODES))
    return sorted(int(found[1]) for found in names if found)


def _read_numa_nodes(attributes: Attributes) -> tuple[NumaNode, ...]:
    return tuple(
        NumaNode(node, attributes.line(f"{NUMA_NODES}/node{node}/cpulist"))
        for node in numa_node_ids(attributes)
    )
