"""Reads files of limited size in any common encoding, and replaces files atomically."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

MAX_BYTES = 4 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


class TooLargeError(OSError):
    """A file is larger than its reader's limit."""


def read_bytes(path: str | Path, limit: int = MAX_BYTES) -> bytes:
    """Return the content of a file or a pipe, unless it has more than `limit` bytes."""
    content = bytearray()
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while (size := max(size, len(content))) <= limit and (chunk := file.read(1 << 16)):
            content += chunk
    if size > limit:
        raise TooLargeError(errno.EFBIG, f"it is larger than {limit >> 20} MiB", str(path))
    return bytes(content)


def decode(raw: bytes) -> str:
    """Return the text with Unix line ends, whichever encoding and line ends it was saved with."""
    import charset_normalizer

    # With a sample of one character, the first encoding that fits the whole file wins. Larger
    # samples judge how plausible the text looks, and take some valid UTF-8 for Windows-1252.
    found = charset_normalizer.from_bytes(
        raw, 1, 1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return io.IncrementalNewlineDecoder(None, True).decode(str(found[0]), final=True)


def read_text(path: str, limit: int = MAX_BYTES) -> str:
    return decode(read_bytes(path, limit))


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
