"""A sysroot held in memory, so that a tarball is never unpacked onto the machine."""

import errno
import os
from dataclasses import dataclass

_MAX_LINKS = 40


@dataclass(frozen=True, slots=True)
class Link:
    """A symbolic link."""

    target: str


Folder = dict[str, "Folder | bytes | Link"]


class MemoryTree:
    """A Sysroot made of nested dicts."""

    def __init__(self, origin: str, top: Folder) -> None:
        self.origin = origin
        self.top = top

    def read(self, path: str, limit: int = -1, offset: int = 0) -> bytes:
        node = self._find(path, follow_last=False)
        if not isinstance(node, bytes):
            raise _error(errno.ELOOP if isinstance(node, Link) else errno.EISDIR)
        return node[offset:] if limit < 0 else node[offset : offset + limit]

    def readlink(self, path: str) -> str:
        node = self._find(path, follow_last=False)
        if not isinstance(node, Link):
            raise _error(errno.EINVAL)
        return node.target

    def listdir(self, path: str) -> list[str]:
        node = self._find(path)
        if not isinstance(node, dict):
            raise _error(errno.ENOTDIR)
        return list(node)

    def is_dir(self, path: str) -> bool:
        try:
            return isinstance(self._find(path), dict)
        except OSError:
            return False

    def resolve(self, path: str) -> str | None:
        trail = self._walk(path, follow_last=True)
        return None if trail is None else "/".join(name for name, _ in trail[1:])

    def _find(self, path: str, follow_last: bool = True) -> Folder | bytes | Link:
        trail = self._walk(path, follow_last)
        node = trail[-1][1] if trail else None
        if node is None:
            raise _error(errno.ENOENT)
        return node

    def _walk(
        self, path: str, follow_last: bool
    ) -> list[tuple[str, Folder | bytes | Link | None]] | None:
        """Return the (name, node) pairs along a path, with None for a node that is absent.

        Return None instead if the path leaves the tree or has too many links.
        """
        trail: list[tuple[str, Folder | bytes | Link | None]] = [("", self.top)]
        pending = path.split("/")[::-1]
        links = 0
        while pending:
            name = pending.pop()
            if name == "..":
                trail.pop()
                if not trail:
                    return None
            elif name not in ("", "."):
                parent = trail[-1][1]
                node = parent.get(name) if isinstance(parent, dict) else None
                if isinstance(node, Link) and (pending or follow_last):
                    links += 1
                    if node.target.startswith("/") or links > _MAX_LINKS:
                        return None
                    pending += node.target.split("/")[::-1]
                else:
                    trail.append((name, node))
        return trail


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
