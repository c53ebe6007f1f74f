"""Wakes the agent when the kernel announces a change to a PCI, mdev or VFIO device."""

import errno
import logging
import socket
from collections.abc import Callable

from node_agent.host.attributes import parse_address
from node_agent.model.pci import PciAddress
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1

# Guests' taps and disks come and go all day, and say nothing about GPUs.
_SUBSYSTEMS = frozenset(
    b"SUBSYSTEM=" + name for name in (b"pci", b"mdev", b"vfio", b"vfio-dev", b"iommu")
)


def concerns_gpus(message: bytes) -> bool:
    return not _SUBSYSTEMS.isdisjoint(message.split(b"\0"))


def function_in(message: bytes) -> PciAddress | None:
    """Return the address of the PCI function that the event is about, or whose child it is."""
    path = message.partition(b"\0")[0].decode(errors="replace").split("/")
    return next(filter(None, map(parse_address, reversed(path))), None)


def listen(wake: Callable[[PciAddress | None], None]) -> None:
    """Call `wake` with each event's function, for as long as the process lives."""
    try:
        channel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT)
        channel.bind((0, _KERNEL_GROUP))
    except OSError as error:
        _warn_unavailable(error)
        return
    spawn("uevents", lambda: _receive(channel, wake))


def _receive(channel: socket.socket, wake: Callable[[PciAddress | None], None]) -> None:
    while True:
        try:
            if concerns_gpus(message := channel.recv(8192)):
                wake(function_in(message))
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                _warn_unavailable(error)
                return
            wake(None)  # Events were dropped, and any of them could have mattered.


def _warn_unavailable(error: OSError) -> None:
    LOG.warning(
        "Cannot receive kernel uevents (%s), so hardware changes show only at the next resync. "
        "Allow AF_NETLINK sockets for the service.",
        error.strerror,
    )
