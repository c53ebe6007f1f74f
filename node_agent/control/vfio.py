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
    """A copied tree has a plain file there, and a kernel with only iommufd has nothing."""
    node = f"dev/vfio/{group}"
    there = machine.is_writable and machine.exists(node)
    return there and stat.S_ISCHR(os.stat(machine.path(node)).st_mode)


def is_viable(machine: Machine, group: int) -> bool:
    """A guest that starts while the group is open here fails."""
    path = machine.path(f"dev/vfio/{group}")

    def ask() -> bool:
        with open(path, "r+b", buffering=0) as node:
            status = fcntl.ioctl(node, _GROUP_GET_STATUS, _STATUS.pack(_STATUS.size, 0))
        return bool(_STATUS.unpack(status)[1] & _VIABLE)

    return machine.bounded(f"open /dev/vfio/{group}", ask)
