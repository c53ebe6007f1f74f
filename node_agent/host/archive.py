"""Validates a tarball of a host, and loads it into memory."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, AnyStr, cast

from node_agent.host import saved_log
from node_agent.host.memory_tree import Folder, Link, MemoryTree
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

MANIFEST = "capture.json"
FORMAT_VERSION = 2

# A server with 226 PCI functions comes to 8,500 entries and 8 MiB.
MAX_BYTES = 256 << 20
MAX_ENTRIES = 100_000
MAX_KEPT_BYTES = 32 << 20
"""The limit on the names and contents that stay in memory. Equal ones count once."""
MAX_PATH = 1024

_MIB = 1 << 20
_READ_BYTES = saved_log.MAX_BYTES + 1
"""No reader of a sysroot asks for more of a file than this, so the rest is not kept."""
_RECAPTURE = "Copy it again, or make a new one with `node-agent capture`."
_DECOMPRESSORS: dict[bytes, Callable[[str], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}


def load_archive(path: str) -> MemoryTree:
    try:
        with _decompressed(path) as source:
            top = _unwrap(_Loader(path).load(_Stream(path, source)))
    except PermissionError as error:
        cause = f"Cannot read {path}: {error.strerror}"
        raise BadInput("SysrootUnreadable", cause, "Check its permissions.") from None
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = f"{path} is corrupt, or is not a tarball: {one_line(str(error))}"
        raise BadInput("ArchiveCorrupt", cause, _RECAPTURE) from None
    tree = MemoryTree(path, top)
    # Any host has links such as dev/fd that lead outside. The tree never follows them, but under
    # sys/ one would hide devices.
    for link in _links({"sys": top.get("sys", {})}):
        if tree.resolve(link) is None:
            raise _escapes(path, link)
    _check_version(path, top.get(MANIFEST))
    return tree


def _decompressed(path: str) -> io.BufferedIOBase:
    with open(path, "rb") as raw:
        magic = raw.read(8)
    opener = next((how for start, how in _DECOMPRESSORS.items() if magic.startswith(start)), None)
    return opener(path) if opener else open(path, "rb")


class _Stream:
    """The decompressed tarball, of which only a limited amount can be read."""

    def __init__(self, path: str, source: io.BufferedIOBase) -> None:
        self._path = path
        self._source = source
        self.tell = source.tell
        self.last_read = b""

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        self._check(position)
        self._source.seek(position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MIB:  # tarfile reads an extended header whole, whatever its size.
            raise tarfile.ReadError("it has a header that is larger than 1 MiB")
        self.last_read = self._source.read(size)
        self._check(self.tell())
        return self.last_read

    def _check(self, position: int) -> None:
        if position > MAX_BYTES:
            raise _too_large(self._path, f"{MAX_BYTES // _MIB} MiB")


class _Loader:
    """Builds the tree from a tarball's entries, within the limits."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._top: Folder = {}
        self._shared: dict[object, object] = {}
        self._entries = self._kept_bytes = 0

    def load(self, stream: _Stream) -> Folder:
        size = 0
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                size += member.size  # A sparse file is larger than the space that it takes.
                if size > MAX_BYTES:
                    raise _too_large(self._path, f"{MAX_BYTES // _MIB} MiB")
                self._add(archive, member)
        # tarfile takes a damaged or missing header for the end of the archive.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it stops short of its end marker")
        while stream.read(_MIB):  # A decompressor verifies its checksum only at the end.
            pass
        return self._top

    def _add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self._count_entry()
        if parts := _parts(self._path, member.name):
            folder, name = self._folder(parts[:-1], member.name), self._share(parts[-1])
            if member.isdir():
                folder.setdefault(name, {})
            else:
                folder[name] = self._content(archive, member)

    def _folder(self, parts: list[str], name: str) -> Folder:
        folder = self._top
        for part in parts:
            if part not in folder:
                self._count_entry()
                folder[self._share(part)] = {}
            child = folder[part]
            if isinstance(child, Link):
                raise _escapes(self._path, name)
            if isinstance(child, bytes):
                raise tarfile.ReadError(f"{name} lies inside a file")
            folder = child
        return folder

    def _content(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes | Link:
        if member.issym():
            if len(member.linkname) > 4 * MAX_PATH:
                raise _too_large(self._path, f"{4 * MAX_PATH} characters in a link")
            return Link(self._share(member.linkname))
        if member.islnk():
            target = "/".join(_parts(self._path, member.linkname))
            return MemoryTree(self._path, self._top).read(target)
        if not (member.isfile() and (file := archive.extractfile(member))):
            return b""  # A device node only needs to exist.
        size = min(member.size, _READ_BYTES)
        pieces = (file.read(min(_MIB // 2, size - at)) for at in range(0, size, _MIB // 2))
        return self._share(b"".join(pieces))

    def _share(self, value: AnyStr) -> AnyStr:
        if value not in self._shared:
            self._kept_bytes += len(value)
            if self._kept_bytes > MAX_KEPT_BYTES:
                raise _too_large(self._path, f"{MAX_KEPT_BYTES // _MIB} MiB of distinct content")
        return cast(AnyStr, self._shared.setdefault(value, value))

    def _count_entry(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise _too_large(self._path, f"{MAX_ENTRIES:,} entries")


def _parts(path: str, name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _escapes(path, name)
    if len(name) > MAX_PATH:
        raise _too_large(path, f"{MAX_PATH} characters in a name")
    return parts


def _unwrap(top: Folder) -> Folder:
    """Strip the leading folder that a tarball of a whole sysroot has in every path."""
    inner = [node for node in top.values() if isinstance(node, dict) and "sys" in node]
    return inner[0] if "sys" not in top and len(inner) == 1 else top


def _links(top: Folder) -> Iterator[str]:
    pending = [("", top)]
    while pending:
        prefix, folder = pending.pop()
        for name, node in folder.items():
            if isinstance(node, Link):
                yield prefix + name
            elif isinstance(node, dict):
                pending.append((f"{prefix}{name}/", node))


def _check_version(path: str, manifest: object) -> None:
    if not isinstance(manifest, bytes):
        return  # A plain tarball of sys/ has no manifest.
    try:
        version = int(json.loads(manifest[:_MIB])["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise BadInput("ArchiveCorrupt", f"{MANIFEST} in {path} is corrupt", _RECAPTURE) from None
    if version > FORMAT_VERSION:
        raise BadInput(
            "ArchiveTooNew",
            f"{path} has capture format {version}, and this agent reads up to {FORMAT_VERSION}",
            "Open it with a newer agent.",
        )


def _too_large(path: str, limit: str) -> BadInput:
    return BadInput(
        "ArchiveTooLarge",
        f"{path} is too large: it unpacks to more than {limit}",
        "Make one with `node-agent capture`, or unpack it and name the folder.",
    )


def _escapes(path: str, name: str) -> BadInput:
    return BadInput(
        "SysrootEscapes",
        f"The entry {one_line(name)} in {path} points outside the archive, or is a link loop",
        "Make a new one with `node-agent capture`.",
    )
