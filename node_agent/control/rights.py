"""What this process may do to the host's devices, and what a feature needs of that."""

import enum
import os
import re
from dataclasses import dataclass
from pathlib import Path

_CAP_SYS_ADMIN = 21


class Right(enum.StrEnum):
    """Something that a unit's or a pod's confinement can take away."""

    WRITE_SYSFS = "writeSysfs"
    SYS_ADMIN = "sysAdmin"


@dataclass(frozen=True, slots=True)
class Need:
    """What the service needs for something that is switched on, and how a site grants that."""

    option: str
    rights: tuple[Right, ...]
    drop_in: str
    component: str


def lacking(origin: str) -> tuple[Right, ...]:
    """Return the rights that this process lacks on the machine, or on the sysroot `origin`."""
    folders = (Path(origin, "sys/devices"), Path(origin, "sys/bus/pci"))
    found = []
    if any(folder.is_dir() and not os.access(folder, os.W_OK) for folder in folders):
        found.append(Right.WRITE_SYSFS)
    if origin == "/" and not _has_capability(_CAP_SYS_ADMIN):
        found.append(Right.SYS_ADMIN)
    return tuple(found)


def _has_capability(number: int) -> bool:
    effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(effective and int(effective[1], 16) >> number & 1)
