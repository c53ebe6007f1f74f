"""Validates a tarball of a host, and loads it into memory."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from node_agent.host.memory_tree import Folder, Link, MemoryTree
from node_agent.model.errors import BadInput
from node_agent.model.text import one_line

MANIFEST = "capture.json"
FORMAT_VERSION = 1

# A server with 226 PCI functions comes to 8,500 entries and 8 MiB.
MAX_BYTES = 256 << 20
MAX_ENTRIES = 250_000
MAX_PATH = 1024

_MIB = 1 << 20
_RECAPTURE = "Copy it again, or make a new one with `node-agent capture`."
_DECOMPRESSORS: dict[bytes, Callable[[str], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}


def load_archive(path: str) -> MemoryTree:
    try:
        with tempfile.SpooledTemporaryFile(16 * _MIB) as plain:
            _decompress(path, plain)
            top = _unwrap(_read_entries(path, plain))
    except PermissionError as error:
        cause = f"Cannot read {path}: {error.strerror}"
        raise BadInput("SysrootUnreadable", cause, "Check its permissions.") from None
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = f"{path} is corrupt, or is not a tarball: {one_line(str(error))}"
        raise BadInput("ArchiveCorrupt", cause, _RECAPTURE) from None
    tree = MemoryTree(path, top)
    for link in _links(top):
        if tree.resolve(link) is None:
            raise _escapes(path, link)
    _check_version(path, top.get(MANIFEST))
    return tree


def _decompress(path: str, plain: IO[bytes]) -> None:
    """Decompress the whole file, since a decompressor verifies its checksum only at the end."""
    with open(path, "rb") as raw:
        magic = raw.read(8)
    opener = next((how for start, how in _DECOMPRESSORS.items() if magic.startswith(start)), None)
    with opener(path) if opener else open(path, "rb") as source:
        while chunk := source.read(_MIB):
            plain.write(chunk)
            if plain.tell() > MAX_BYTES:
                raise _too_large(path, f"{MAX_BYTES // _MIB} MiB")
    plain.seek(0)


def _read_entries(path: str, plain: IO[bytes]) -> Folder:
    top: Folder = {}
    size = 0
    with tarfile.open(fileobj=plain, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            size += member.size  # A sparse file is larger than the space that it takes.
            if size > MAX_BYTES:
                raise _too_large(path, f"{MAX_BYTES // _MIB} MiB")
            if count > MAX_ENTRIES:
                raise _too_large(path, f"{MAX_ENTRIES:,} entries")
            if parts := _parts(path, member.name):
                folder = _folder(path, top, parts[:-1], member.name)
                if member.isdir():
                    folder.setdefault(parts[-1], {})
                else:
                    folder[parts[-1]] = _content(path, archive, member, top)
        # tarfile takes a damaged or missing header for the end of the archive.
        plain.seek(archive.offset)
        if plain.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it stops short of its end marker")
    return top


def _parts(path: str, name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise _escapes(path, name)
    if len(name) > MAX_PATH:
        raise _too_large(path, f"{MAX_PATH} characters in a name")
    return parts


def _folder(path: str, top: Folder, parts: list[str], name: str) -> Folder:
    for part in parts:
        child = top.setdefault(part, {})
        if isinstance(child, Link):
            raise _escapes(path, name)
        if isinstance(child, bytes):
            raise tarfile.ReadError(f"{name} lies inside a file")
        top = child
    return top


def _content(
    path: str, archive: tarfile.TarFile, member: tarfile.TarInfo, top: Folder
) -> bytes | Link:
    if member.issym():
        return Link(member.linkname)
    if member.islnk():
        return MemoryTree(path, top).read("/".join(_parts(path, member.linkname)))
    content = archive.extractfile(member) if member.isfile() else None
    return content.read() if content else b""  # A device node only needs to exist.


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
        version = int(json.loads(manifest)["version"])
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
