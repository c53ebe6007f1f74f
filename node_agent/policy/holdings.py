"""Which guest holds which GPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from node_agent.model.gpu import Mdev
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.virt import Guest


@dataclass(frozen=True, slots=True)
class Holding:
    gpu: PciAddress | None
    """None for an mdev that neither sysfs nor libvirt knows."""
    function: PciAddress | None = None
    mdev: str | None = None
    mdev_type: str | None = None


def held_cards(snapshot: Snapshot) -> dict[Guest, list[Holding]]:
    """As `holdings`, and also on cards and VFs that are only remembered."""

    def absent_card(function: PciAddress) -> PciAddress | None:
        if card := snapshot.card_of(function):
            return card.address
        if function in snapshot.host.hardware.addresses:
            return None
        possible = (gpu.address for gpu in snapshot.host.gpus if gpu.could_have_vf(function))
        siblings = (gpu.address for gpu in snapshot.gpus if gpu.address.shares_slot(function))
        return next(possible, None) or next(siblings, None)

    return holdings(
        snapshot.host, absent_card, [mdev for gpu in snapshot.gpus for mdev in gpu.mdevs]
    )


def holdings(
    host: Host,
    otherwise: Callable[[PciAddress], PciAddress | None] = lambda _: None,
    remembered: Iterable[Mdev] = (),
) -> dict[Guest, list[Holding]]:
    """The guests, running or not, that hold a GPU, one of its functions or an mdev on it."""
    view = host.libvirt.view
    if view is None:
        return {}
    cards = {function.address: gpu.address for gpu in host.gpus for function in gpu.functions}
    # A guest's mdev may be only defined, and then libvirt alone knows its parent.
    mdevs: dict[str, tuple[PciAddress | None, str | None]]
    mdevs = {mdev.uuid: (mdev.parent, mdev.type) for mdev in remembered}
    mdevs |= {mdev.uuid: (mdev.parent, mdev.type) for mdev in view.mdevs if mdev.parent}
    mdevs |= {mdev.uuid: (mdev.parent, mdev.type) for gpu in host.gpus for mdev in gpu.mdevs}

    def card_of(function: PciAddress) -> PciAddress | None:
        siblings = (gpu.address for gpu in host.gpus if gpu.address.shares_slot(function))
        return cards.get(function) or next(siblings, None) or otherwise(function)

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
