"""Reads from sysfs how a card can be reset, and what shares its bus."""

from collections.abc import Collection

from node_agent.features.cleaning.model import Wiring
from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress, host_device_kind

_VGA = 0x0300


def read(root: Sysroot, card: Card, gpus: Collection[PciAddress]) -> Wiring:
    attributes = Attributes(root)
    address = card.address
    path = f"{PCI_DEVICES}/{address}"
    names = attributes.names(path)
    methods = attributes.text(f"{path}/reset_method")
    bridge = parse_address(card.upstream[-1]) if card.upstream else None
    can_reset = bridge and "reset_subordinate" in attributes.names(f"{PCI_DEVICES}/{bridge}")
    siblings = []
    neighbours = []
    for other in sorted(attributes.addresses(PCI_DEVICES) - {address}):
        folder = f"{PCI_DEVICES}/{other}"
        is_on_bus = (other.domain, other.bus) == (address.domain, address.bus)
        if not is_on_bus or attributes.link_name(f"{folder}/physfn") == str(address):
            continue
        is_foreign = other in gpus or host_device_kind(attributes.pci_class(f"{folder}/class"))
        if other.shares_slot(address) and not is_foreign:
            siblings.append(other)
        elif other in gpus or _is_in_use(attributes, folder):
            neighbours.append(other)
    return Wiring(
        address,
        card.id,
        is_present=root.is_dir(path),
        has_reset="reset" in names,
        listed=None if methods is None else tuple(methods.split()),
        is_vga=attributes.pci_class(f"{path}/class") == _VGA,
        can_remove="remove" in names,
        bridge=bridge if can_reset else None,
        siblings=tuple(siblings),
        neighbours=tuple(neighbours),
        has_vendor_reset=root.is_dir("sys/module/vendor_reset"),
    )


def _is_in_use(attributes: Attributes, folder: str) -> bool:
    """Whether a device has a driver, or is a bridge with devices below it."""
    return bool(attributes.link_name(f"{folder}/driver") or attributes.addresses(folder))
