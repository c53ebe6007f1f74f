"""Every PCI function, as far as a device_spec can tell them apart."""

import contextlib

from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.pci import PciAddress, PciFunction, PciId


def read_functions(root: Sysroot) -> tuple[PciFunction, ...]:
    """One that cannot be read is left out. If it belongs to a GPU, the scan has said so."""
    attributes = Attributes(root)
    functions = []
    for name in attributes.names(PCI_DEVICES):
        path = f"{PCI_DEVICES}/{name}"
        vendor, product = attributes.pci_id(f"{path}/vendor"), attributes.pci_id(f"{path}/device")
        parent = attributes.link_name(f"{path}/physfn")
        if vendor and product:
            with contextlib.suppress(ValueError):
                functions.append(
                    PciFunction(
                        PciAddress.parse(name),
                        PciId(vendor, product),
                        physfn=PciAddress.parse(parent) if parent else None,
                        sriov_capable=not parent
                        and bool(attributes.count(f"{path}/sriov_totalvfs")),
                    )
                )
    return tuple(sorted(functions, key=lambda function: function.address))
