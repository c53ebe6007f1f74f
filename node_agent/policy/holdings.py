"""Which guest holds which GPU."""

from dataclasses import dataclass

from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.virt import Guest


@dataclass(frozen=True, slots=True)
class Holding:
    gpu: PciAddress | None
    """None for an mdev that neither sysfs nor libvirt knows."""
    function: PciAddress | None = None
    mdev: str | None = None
    mdev_type: str | None = None


def holdings(host: Host) -> dict[Guest, list[Holding]]:
    """The guests, running or not, that hold a GPU, one of its functions or an mdev on it."""
    view = host.libvirt.view
    if view is None:
        return {}
    cards = {function.address: gpu.address for gpu in host.gpus for function in gpu.functions}
    # A guest's mdev may be only defined, and then libvirt alone knows its parent.
    mdevs = {mdev.uuid: (mdev.parent, mdev.type) for mdev in view.mdevs}
    mdevs |= {mdev.uuid: (mdev.parent, mdev.type) for gpu in host.gpus for mdev in gpu.mdevs}

    def card_of(function: PciAddress) -> PciAddress | None:
        siblings = (gpu.address for gpu in host.gpus if gpu.address.shares_slot(function))
        return cards.get(function) or next(siblings, None)

    result = {}
    for guest in view.guests:
        held = [
            Holding(card, function)
            for function in sorted(guest.pci_devices)
            if (card := card_of(function))
        ]
        for uuid in sorted(guest.mdevs):
            parent, kind = mdevs.get(uuid, (None, None))
            held.append(Holding(card_of(parent) if parent else None, parent, uuid, kind))
        if held:
            result[guest] = held
    return result
