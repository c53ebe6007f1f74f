"""Limits on what a server may send, and on how long it may ask the agent to wait."""

import contextlib
import email.utils
import time
from collections.abc import Iterable, Iterator

MAX_BYTES = 16 << 20
CHUNK_BYTES = 65536

_LONGEST_RETRY_AFTER = 120.0


def read_body(chunks: Iterable[bytes], seconds: float) -> bytes:
    """Join the chunks within a deadline.

    A socket timeout alone lets a slow server take for ever.
    """
    body, deadline = bytearray(), time.monotonic() + seconds
    for chunk in chunks:
        body += chunk
        _check_size(body)
        if time.monotonic() > deadline:
            raise TimeoutError
    return bytes(body)


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *complete, rest = (rest + chunk).split(b"\n")
        yield from filter(None, complete)
        _check_size(rest)


def retry_after(header: str | None) -> float:
    """Return the delay in a Retry-After header, which holds either seconds or a date."""
    seconds, text = 0.0, (header or "").strip()
    with contextlib.suppress(ValueError, OverflowError):
        if text.isdecimal():
            seconds = float(text)
        else:
            seconds = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER)


def _check_size(data: bytes | bytearray) -> None:
    if len(data) > MAX_BYTES:
        raise OSError(0, f"its answer exceeds {MAX_BYTES >> 20} MiB")
