"""One pass over sysfs. Nothing is kept from the last, so nothing can be stale."""

import functools
import re
from dataclasses import replace

from node_agent.host import timeouts
from node_agent.host.attributes import Attributes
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


class _UnidentifiedError(Exception):
    """A function's class or ids cannot be read, so it may or may not be a GPU. Or it hangs."""


def list_functions(root: Sysroot) -> list[str]:
    try:
        return sorted(root.listdir(PCI_DEVICES))
    except OSError as error:
        raise BadInput(
            "SysfsUnreadable",
            f"Cannot list {PCI_DEVICES} under {root.origin}: {error.strerror}",
            "Check that sysfs is mounted, or that the sysroot holds sys/.",
        ) from None


def scan(root: Sysroot, rules: GpuRules) -> Hardware:
    attributes = Attributes(root)
    gpus, unidentified = [], set()
    names = list_functions(root)
    for name in names:
        path = f"{PCI_DEVICES}/{name}"
        warnings = len(attributes.warnings)
        gpu, identified = None, True
        try:
            gpu = _read_if_gpu(attributes, name, rules)
        except _UnidentifiedError:
            identified = False
        if gpu is None and identified:
            continue
        if not root.is_dir(path):
            del attributes.warnings[warnings:]
            attributes.warn(path, "vanished during the scan")
        elif gpu:
            gpus.append(gpu)
        elif address := _address(attributes, name):
            unidentified.add(address)
    return Hardware(
        gpus=tuple(sorted(gpus, key=lambda gpu: gpu.address)),
        numa_nodes=_read_numa_nodes(attributes),
        kernel=attributes.line(KERNEL_RELEASE),
        addresses=frozenset(filter(None, map(_parse_address, names))),
        mdev_parents=frozenset(filter(None, map(_parse_address, attributes.names(MDEV_PARENTS)))),
        vfio_nodes=_read_vfio_nodes(attributes),
        unidentified=frozenset(unidentified),
        warnings=tuple(dict.fromkeys(attributes.warnings)),
    )


def read_cards_again(root: Sysroot, hardware: Hardware) -> Hardware:
    """Read the known GPUs once more, as after a change to them, and nothing else on the bus."""

    def again(gpu: Gpu) -> Gpu:
        try:
            return _read_with_timeout(Attributes(root), gpu.address, gpu.id)
        except _UnidentifiedError:
            return replace(gpu, complete=False)

    return replace(hardware, gpus=tuple(map(again, hardware.gpus)))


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
    """The class and ids come from the kernel's memory. The rest can reach the card."""
    own = Attributes(attributes.root)
    try:
        gpu = timeouts.read((own.root.origin, address), lambda: read_card(own, address, pci_id))
    except TimeoutError:
        attributes.warn(
            f"{PCI_DEVICES}/{address}", f"gives no answer within {timeouts.SECONDS:g} s"
        )
        raise _UnidentifiedError from None
    attributes.warnings += own.warnings
    return gpu


def _is_virtual_function(root: Sysroot, path: str) -> bool:
    try:
        root.readlink(f"{path}/physfn")
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    except OSError:
        pass  # It is there, though a copy has turned it into a file or a folder.
    return True


@functools.lru_cache(maxsize=8192)
def _parse_address(name: str) -> PciAddress | None:
    try:
        return PciAddress.parse(name)
    except ValueError:
        return None


def _address(attributes: Attributes, name: str) -> PciAddress | None:
    address = _parse_address(name)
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
