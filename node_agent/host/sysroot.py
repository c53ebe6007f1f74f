"""The sysroot: the tree that is read in place of `/`. It is this machine, a folder or a capture."""

import os
from collections.abc import Hashable
from typing import Protocol

from node_agent.model.errors import BadInput

PCI_DEVICES = "sys/bus/pci/devices"
LIVE = "/"

# sysfs caps a text attribute at one page, which is 64 KiB on POWER and some Arm servers.
ATTRIBUTE_LIMIT = 65536


class Sysroot(Hashable, Protocol):
    """A read-only file tree.

    Paths are relative, and errors are those that the kernel would give.
    """

    origin: str

    def read(self, path: str, limit: int = ATTRIBUTE_LIMIT, offset: int = 0) -> bytes: ...

    def readlink(self, path: str) -> str: ...

    def listdir(self, path: str) -> list[str]: ...

    def is_dir(self, path: str) -> bool: ...

    def resolve(self, path: str) -> str | None:
        """Return the path with its links resolved, or None if it leads outside the root."""


class Directory:
    """A Sysroot on disk."""

    def __init__(self, path: str) -> None:
        self.origin = os.path.realpath(path)
        self._prefix = self.origin.rstrip("/") + "/"

    def read(self, path: str, limit: int = ATTRIBUTE_LIMIT, offset: int = 0) -> bytes:
        # Real attributes are never links or FIFOs. In a copied tree, one could leak data or block.
        descriptor = os.open(self._prefix + path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return os.pread(descriptor, limit, offset) if offset else os.read(descriptor, limit)
        finally:
            os.close(descriptor)

    def readlink(self, path: str) -> str:
        return os.readlink(self._prefix + path)

    def listdir(self, path: str) -> list[str]:
        return os.listdir(self._prefix + path)

    def is_dir(self, path: str) -> bool:
        return os.path.isdir(self._prefix + path)

    def resolve(self, path: str) -> str | None:
        real = os.path.realpath(self._prefix + path)
        return real.removeprefix(self._prefix) if real.startswith(self._prefix) else None


def origin_of(path: str | None) -> str:
    return os.path.realpath(path or LIVE)


def open_sysroot(path: str | None) -> Sysroot:
    origin = origin_of(path)
    if os.path.isdir(origin):
        root = Directory(origin)
        if origin != LIVE:
            _refuse_links_outside(root)
        return root
    if not os.path.isfile(origin):
        raise BadInput(
            "SysrootMissing",
            f"The sysroot {path} does not exist, or is neither a folder nor a file",
            "Name a folder that holds sys/, or a tarball from `node-agent capture`.",
        )
    from node_agent.host.archive import load_archive  # Only a replay pays for tarfile.

    return load_archive(origin)


def _refuse_links_outside(root: Directory) -> None:
    try:
        names = root.listdir(PCI_DEVICES)
    except OSError:
        return  # The scan reports this.
    for name in names:
        if root.resolve(f"{PCI_DEVICES}/{name}") is None:
            raise BadInput(
                "SysrootEscapes",
                f"{PCI_DEVICES}/{name} in the sysroot {root.origin} points outside it",
                "Keep links relative when you copy a tree, or use `node-agent capture`.",
            )
