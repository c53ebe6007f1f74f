"""Reads every PCI function, with the properties that a device_spec can match on."""

from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.scan import ALL_BUSES
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.host import Hardware
from node_agent.model.pci import PciAddress, PciFunction, PciId


def read_functions(
    root: Sysroot,
    hardware: Hardware,
    last: tuple[PciFunction, ...] = (),
    only: tuple[str, ...] = ALL_BUSES,
) -> tuple[PciFunction, ...]:
    """Return the readable functions. The scan itself warns about a GPU's unreadable ones.

    Those whose names do not start with one of `only` are taken from `last`. If nothing has
    changed, the result is `last` itself, so that what was worked out from it is used again.
    """
    if not only:
        return last
    attributes = Attributes(root)
    # The scan has just read these, and the kernel gives a VF the vendor of its card.
    vfs = {
        vf.address: PciFunction(vf.address, PciId(gpu.id.vendor, vf.product_id), gpu.address)
        for gpu in hardware.gpus
        if str(gpu.address).startswith(only)
        for vf in gpu.vfs
        if vf.product_id
    }
    addresses = sorted(each for each in hardware.addresses if str(each).startswith(only))
    found = (vfs.get(address) or _read(attributes, address) for address in addresses)
    functions = list(filter(None, found))
    if functions == [each for each in last if str(each.address).startswith(only)]:
        return last
    functions += (each for each in last if not str(each.address).startswith(only))
    return tuple(sorted(functions, key=lambda function: function.address))


def _read(attributes: Attributes, address: PciAddress) -> PciFunction | None:
    path = f"{PCI_DEVICES}/{address}"
    vendor = attributes.pci_id(f"{path}/vendor")
    product = attributes.pci_id(f"{path}/device")
    parent = attributes.link_name(f"{path}/physfn")
    physfn = parse_address(parent) if parent else None
    if not (vendor and product) or (parent and not physfn):
        return None
    is_capable = not parent and bool(attributes.count(f"{path}/sriov_totalvfs"))
    return PciFunction(address, PciId(vendor, product), physfn, is_capable)
