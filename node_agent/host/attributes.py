"""Reads sysfs attributes, and turns failures into warnings."""

import errno
import functools
import re

from node_agent.host.sysroot import Sysroot
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line

_PADDING = b" \t\r\n\0"
_COUNT = re.compile(rb"[0-9]{1,9}")
_NODE = re.compile(rb"-1|[0-9]{1,4}")
_ID = re.compile(rb"(?:0x)?([0-9a-f]{4})", re.IGNORECASE)
_UNPADDED_ID = re.compile(rb"[0-9a-f]{1,4}")
_CLASS = re.compile(rb"(?:0x)?([0-9a-f]{4})[0-9a-f]{2}", re.IGNORECASE)


@functools.lru_cache(maxsize=8192)
def parse_address(name: str) -> PciAddress | None:
    """Return the PCI address that a name spells, or None if it is something else."""
    try:
        return PciAddress.parse(name)
    except ValueError:
        return None


class Attributes:
    """A reader of sysfs attributes that collects warnings.

    An unreadable or garbled attribute gives None and a warning. An absent one gives None, and warns
    only if it is `required`.
    """

    def __init__(self, root: Sysroot) -> None:
        self.root = root
        self.warnings: list[str] = []

    def warn(self, path: str, problem: str) -> None:
        self.warnings.append(one_line(f"/{path} {problem}"))

    def raw(self, path: str, required: bool = False) -> bytes | None:
        try:
            return self.root.read(path).strip(_PADDING)
        except OSError as error:
            self._failed(path, error, required)
            return None

    def text(self, path: str) -> str | None:
        raw = self.raw(path)
        try:
            return None if raw is None else raw.decode()
        except UnicodeDecodeError:
            self.warn(path, "is garbled: it is not text")
            return None

    def line(self, path: str) -> str | None:
        return one_line(self.text(path) or "", 200) or None

    def count(self, path: str, required: bool = False) -> int | None:
        found = self._match(path, _COUNT, "a count", required)
        return int(found[0]) if found else None

    def numa_node(self, path: str) -> int | None:
        found = self._match(path, _NODE, "a NUMA node", False)
        return int(found[0]) if found and found[0] != b"-1" else None

    def pci_id(self, path: str, required: bool = False) -> str | None:
        found = self._match(path, _ID, "a PCI id", required)
        return found[1].decode().lower() if found else None

    def unpadded_id(self, path: str) -> str | None:
        found = self._match(path, _UNPADDED_ID, "a PCI id", False)
        return found[0].decode().zfill(4) if found else None

    def pci_class(self, path: str) -> int | None:
        """Return the base class and subclass, without the programming interface."""
        found = self._match(path, _CLASS, "a PCI class", True)
        return int(found[1], 16) if found else None

    def link_name(self, path: str, required: bool = False) -> str | None:
        try:
            return one_line(self.root.readlink(path).rstrip("/").rpartition("/")[2], 200)
        except OSError as error:
            if error.errno == errno.EINVAL:
                self.warn(path, "should be a link")
            else:
                self._failed(path, error, required)
            return None

    def link_number(self, path: str) -> int | None:
        name = self.link_name(path)
        if name is None:
            return None
        if not _COUNT.fullmatch(name.encode()):
            self.warn(path, f"is garbled: it links to {name!r}, not to a number")
            return None
        return int(name)

    def names(self, path: str, required: bool = False) -> list[str]:
        try:
            return self.root.listdir(path)
        except OSError as error:
            self._failed(path, error, required)
            return []

    def addresses(self, path: str) -> frozenset[PciAddress]:
        """Return the PCI addresses among a folder's entries."""
        return frozenset(filter(None, map(parse_address, self.names(path))))

    def _match(
        self, path: str, pattern: re.Pattern[bytes], meaning: str, required: bool
    ) -> re.Match[bytes] | None:
        raw = self.raw(path, required)
        if raw is None:
            return None
        found = pattern.fullmatch(raw)
        if not found:
            self.warn(path, f"is garbled: {raw[:40].decode(errors='replace')!r} is not {meaning}")
        return found

    def _failed(self, path: str, error: OSError, required: bool) -> None:
        if required or error.errno != errno.ENOENT:
            self.warn(path, f"cannot be read: {error.strerror}")
