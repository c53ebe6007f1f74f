"""Checks whether the host itself needs the members of an IOMMU group."""

from collections.abc import Iterator, Sequence

from node_agent.model.binding import Member
from node_agent.model.errors import AgentError, Refused
from node_agent.model.pci import ISOLATE, host_device_kind, is_stub_driver
from node_agent.model.text import counted


def needed_by_host(members: Sequence[Member]) -> Iterator[AgentError]:
    """Yield a refusal for each reason that a member must stay on its driver."""
    for member in members:
        address = member.address
        kind = host_device_kind(member.pci_class)
        if member.pci_class is None:
            yield Refused(
                "DeviceUnreadable", f"The class of {address} cannot be read", "See the kernel log."
            )
        if kind and member.driver and not is_stub_driver(member.driver):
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
