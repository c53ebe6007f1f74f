"""Asks the kernel whether a VFIO group could be given to a guest."""

import fcntl
import os
import stat
import struct

from node_agent.control.sysfs import Machine

_GROUP_GET_STATUS = 0x3B67
_VIABLE = 1
_STATUS = struct.Struct("II")


def can_open(machine: Machine, group: int) -> bool:
    """Whether the group's device node exists.

    A copied tree has a plain file in its place, and a kernel with only iommufd has nothing.
    """
    node = f"dev/vfio/{group}"
    there = machine.is_writable and machine.exists(node)
    return there and stat.S_ISCHR(os.stat(machine.path(node)).st_mode)


def is_viable(machine: Machine, group: int) -> bool:
    """Whether the kernel calls the group viable. A guest that starts during this check fails."""
    path = machine.path(f"dev/vfio/{group}")

    def ask() -> bool:
        with open(path, "r+b", buffering=0) as node:
            status = fcntl.ioctl(node, _GROUP_GET_STATUS, _STATUS.pack(_STATUS.size, 0))
        return bool(_STATUS.unpack(status)[1] & _VIABLE)

    return machine.with_timeout(f"open /dev/vfio/{group}", ask)
