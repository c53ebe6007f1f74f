"""Reads files of limited size in any common encoding, and replaces files atomically."""

import codecs
import contextlib
import errno
import io
import itertools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

MAX_BYTES = 4 << 20
CHUNK_BYTES = 1 << 16
_HIGH_BYTES = bytes(range(128, 256))
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


class TooLargeError(OSError):
    """A file is larger than its reader's limit."""


def read_chunks(path: str | Path, limit: int = MAX_BYTES) -> Iterator[bytes]:
    """Yield the content of a file or a pipe, and raise once it is known to exceed `limit` bytes."""
    with open(path, "rb") as file:
        size, count = os.fstat(file.fileno()).st_size, 0
        while size <= limit and (chunk := file.read(CHUNK_BYTES)):
            count += len(chunk)
            if (size := max(size, count)) <= limit:
                yield chunk
    if size > limit:
        raise TooLargeError(errno.EFBIG, f"it is larger than {limit >> 20} MiB", str(path))


def read_bytes(path: str | Path, limit: int = MAX_BYTES) -> bytes:
    """Return the content of a file or a pipe, unless it has more than `limit` bytes."""
    return b"".join(read_chunks(path, limit))


def unzipped(raw: bytes, limit: int = MAX_BYTES) -> bytes:
    """Return at most `limit` + 1 bytes of what gzip has packed, or else `raw` itself.

    A file that is damaged or cut short raises a ValueError, and is never read in part.
    """
    if not raw.startswith(b"\x1f\x8b"):
        return raw
    import gzip
    import zlib

    try:
        return gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
    except (OSError, EOFError, zlib.error):
        raise ValueError("its compression is damaged, or it is cut short") from None


def decode(raw: bytes) -> str:
    """Return the text with Unix line ends, whichever encoding and line ends it was saved with."""
    return io.IncrementalNewlineDecoder(None, True).decode(_text(raw, _ENCODINGS), final=True)


def decode_chunks(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decode a text that is too large to hold whole. Its line ends stay as they are."""
    rest = iter(chunks)
    first = next(rest, b"")
    if wide := _utf_16(first):
        yield from codecs.iterdecode(itertools.chain([first], rest), wide, "replace")
        return
    narrow, held = [each for each in _ENCODINGS if each != "utf_16"], b""
    for chunk in itertools.chain([first], rest):
        # The bytes after the last ASCII one may be half a character, so they wait for the rest.
        chunk = held + chunk
        whole = chunk.rstrip(_HIGH_BYTES) or chunk
        held = chunk[len(whole) :]
        yield _text(whole, narrow)
    yield _text(held, narrow)


def _utf_16(start: bytes) -> str | None:
    """Name the kind of UTF-16 that a text starts in. There, every ASCII character has a zero."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) <= len(start) // 4:
        return None
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf_16"
    return "utf_16_le" if odd > even else "utf_16_be"


def _text(raw: bytes, encodings: list[str]) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        return raw.decode("utf-8-sig")
    import charset_normalizer

    # With a sample of one character, the first encoding that fits the whole file wins. Larger
    # samples judge how plausible the text looks, and take some valid UTF-8 for Windows-1252.
    found = charset_normalizer.from_bytes(
        raw, 1, 1, threshold=100, cp_isolation=encodings, preemptive_behaviour=False
    )
    return str(found[0])


def read_text(path: str, limit: int = MAX_BYTES) -> str:
    return decode(read_bytes(path, limit))


def replace_keeping_owner(path: Path, content: bytes, is_program: bool = False) -> None:
    """Replace a file that others read. An earlier one keeps its mode and its owner."""
    # Nova must not take the draft for one of its own files.
    draft = path.with_name(f".node-agent-{os.getpid()}.tmp")
    earlier = path.stat() if path.exists() else None
    try:
        with replacing(path, draft) as file:
            file.write(content)
            if earlier and (earlier.st_uid, earlier.st_gid) != (os.geteuid(), os.getegid()):
                os.fchown(file.fileno(), earlier.st_uid, earlier.st_gid)
            mode = stat.S_IMODE(earlier.st_mode) if earlier else 0o644
            os.fchmod(file.fileno(), mode | 0o111 if is_program else mode)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def replacing(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """Yield `draft` opened for writing, then sync it to disk and rename it to `path`."""
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
