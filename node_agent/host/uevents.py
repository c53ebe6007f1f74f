"""Wakes the agent when the kernel announces a change to a PCI, mdev or VFIO device."""

import errno
import logging
import socket
from collections.abc import Callable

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


def listen(wake: Callable[[], None]) -> None:
    """Call `wake` from a thread of its own, for as long as the process lives."""
    try:
        channel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_KOBJECT_UEVENT)
        channel.bind((0, _KERNEL_GROUP))
    except OSError as error:
        _warn_unavailable(error)
        return
    spawn("uevents", lambda: _receive(channel, wake))


def _receive(channel: socket.socket, wake: Callable[[], None]) -> None:
    while True:
        try:
            if concerns_gpus(channel.recv(8192)):
                wake()
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                _warn_unavailable(error)
                return
            wake()  # Events were dropped, and any of them could have mattered.


def _warn_unavailable(error: OSError) -> None:
    LOG.warning(
        "Cannot receive kernel uevents (%s), so hardware changes show only at the next resync. "
        "Allow AF_NETLINK sockets for the service.",
        error.strerror,
    )
