"""Reads every PCI function, with the properties that a device_spec can match on."""

from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.pci import PciFunction, PciId


def read_functions(
    root: Sysroot, last: tuple[PciFunction, ...] = (), only: tuple[str, ...] = ("",)
) -> tuple[PciFunction, ...]:
    """Return the readable functions. The scan itself warns about a GPU's unreadable ones.

    Those whose names do not start with one of `only` are taken from `last`. If nothing has
    changed, the result is `last` itself, so that what was worked out from it is used again.
    """
    attributes = Attributes(root)
    functions = []
    for name in (each for each in attributes.names(PCI_DEVICES) if each.startswith(only)):
        path = f"{PCI_DEVICES}/{name}"
        vendor, product = attributes.pci_id(f"{path}/vendor"), attributes.pci_id(f"{path}/device")
        parent = attributes.link_name(f"{path}/physfn")
        physfn = parse_address(parent) if parent else None
        if parent and not physfn:
            continue
        if vendor and product and (address := parse_address(name)):
            capable = not parent and bool(attributes.count(f"{path}/sriov_totalvfs"))
            functions.append(PciFunction(address, PciId(vendor, product), physfn, capable))
    if set(functions) == {each for each in last if str(each.address).startswith(only)}:
        return last
    functions += (each for each in last if not str(each.address).startswith(only))
    return tuple(sorted(functions, key=lambda function: function.address))
