"""What a decommission is to clear from the cards."""

from typing import NamedTuple

from node_agent.model.gpu import Mdev
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor.context import AuditContext


class Leftovers(NamedTuple):
    """The GPUs' mdev definitions, running mdevs, and functions that have a vendor VFIO type."""

    defined: list[Mdev]
    running: list[Mdev]
    typed: list[PciAddress]


def leftovers(snapshot: Snapshot) -> Leftovers:
    host = snapshot.host
    card_at = AuditContext(snapshot, builds=False).card_at
    functions = [function for gpu in host.gpus for function in gpu.functions]
    return Leftovers(
        [m for m in host.defined_mdevs if card_at(m.parent) or m.parent in snapshot.vacated],
        [mdev for each in functions for mdev in each.mdevs],
        [each.address for each in functions if each.vendor_vfio and each.vendor_vfio.current],
    )
