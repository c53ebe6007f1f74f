"""Whether an IOMMU group may be moved to another driver, and its libvirt XML."""

from collections.abc import Iterator, Sequence

from node_agent.features.lifecycle.policy import access
from node_agent.model.binding import Member
from node_agent.model.errors import AgentError, Refused
from node_agent.model.pci import PciAddress, use_to_host
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.policy.holdings import held_cards

ISOLATE = "Use another slot, or turn ACS on in the firmware."


def held(
    snapshot: Snapshot, members: Sequence[Member], at_boot: bool = False
) -> Iterator[AgentError]:
    """At boot, a shut-off guest that is to get the card whole is waiting for just this."""
    if unknown := access.unknown_guests(snapshot.host.libvirt):
        yield unknown
        return
    view, holdings = snapshot.host.libvirt.view, held_cards(snapshot)
    addresses = {member.address for member in members}
    yield from access.held_by_pods(snapshot, addresses)
    for guest in view.guests if view else ():
        parts = (h for h in holdings.get(guest, ()) if h.mdev or h.function not in addresses)
        shared = {each.gpu for each in parts if each.gpu in addresses}
        whole = guest.pci_devices & addresses if guest.running or not at_boot else set()
        if taken := sorted(filter(None, shared | whole)):
            cause = (
                f"{taken[0]} is held by the guest {guest}{'' if guest.running else ', shut off'}"
            )
            yield Refused("GuestsHoldGpus", cause, "Move or delete it first.")


def needed_by_host(members: Sequence[Member]) -> Iterator[AgentError]:
    for member in members:
        address, kind = member.address, use_to_host(member.pci_class)
        if member.pci_class is None:
            yield Refused(
                "DeviceUnreadable", f"The class of {address} cannot be read", "See the kernel log."
            )
        if kind and member.driver and member.driver != "pci-stub":
            cause = f"The group has {address}, the host's {kind}, on {member.driver}"
            yield Refused("HostDevice", cause, ISOLATE)
        if member.is_console:
            remedy = "Make another display the primary one in the firmware."
            yield Refused("HostDevice", f"{address} is the host's console", remedy)
        if member.vfs:
            remedy = "Remove their vGPUs, and turn the VFs off."
            yield Refused("HasVfs", f"{address} has {counted(member.vfs, 'VF')}", remedy)
        if member.mdevs:
            cause = f"{address} has {counted(member.mdevs, 'mdev')}, which unbinding would destroy"
            yield Refused("HasMdevs", cause, "Remove them with mdevctl.")


def hostdev(address: PciAddress, managed: bool) -> str:
    """`managed` has libvirt bind it to VFIO while the guest runs."""
    names = ("domain", "bus", "slot", "function")
    place = " ".join(f"{name}='0x{part}'" for name, part in zip(names, address.fields, strict=True))
    return (
        f"<hostdev mode='subsystem' type='pci' managed='{'yes' if managed else 'no'}'>\n"
        "  <driver name='vfio'/>\n"
        f"  <source>\n    <address {place}/>\n  </source>\n"
        "</hostdev>\n"
    )
