"""Limits on what a server may send, and on how long it may ask the agent to wait."""

import contextlib
import email.utils
import time
from collections.abc import Iterable, Iterator

MAX_BYTES = 16 << 20
CHUNK_BYTES = 65536
# Parsed JSON takes up to 100 bytes for each value, however short its text is. etcd keeps no
# object of more than 1.5 MiB, so one object fits.
MAX_JSON_BYTES = 4 << 20
MAX_JSON_VALUES = 250_000

_LONGEST_RETRY_AFTER = 120.0


class TooLargeError(OSError):
    """An answer is past a limit."""


def read_json(chunks: Iterable[bytes]) -> bytes:
    """Join the chunks of a JSON answer, unless parsing it would take too much memory."""
    body = bytearray()
    for chunk in chunks:
        body += chunk
        _check_size(body, MAX_JSON_BYTES)
    if count_values(body) > MAX_JSON_VALUES:
        raise TooLargeError(0, f"its answer has more than {MAX_JSON_VALUES:,} values")
    return bytes(body)


def count_values(data: bytes | bytearray) -> int:
    """Return an upper bound of the keys and values inside a JSON text, without parsing it."""
    return sum(data.count(mark) for mark in b",:[{")


def read_body(chunks: Iterable[bytes], seconds: float) -> bytes:
    """Join the chunks within a deadline.

    A socket timeout alone lets a slow server take for ever.
    """
    body, deadline = bytearray(), time.monotonic() + seconds
    for chunk in chunks:
        body += chunk
        _check_size(body, MAX_BYTES)
        if time.monotonic() > deadline:
            raise TimeoutError
    return bytes(body)


def lines(chunks: Iterable[bytes], limit: int = MAX_BYTES) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *complete, rest = (rest + chunk).split(b"\n")
        yield from filter(None, complete)
        _check_size(rest, limit)


def retry_after(header: str | None) -> float:
    """Return the delay in a Retry-After header, which holds either seconds or a date."""
    seconds, text = 0.0, (header or "").strip()
    with contextlib.suppress(ValueError, OverflowError):
        if text.isdecimal():
            seconds = float(text)
        else:
            seconds = email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER)


def _check_size(data: bytes | bytearray, limit: int) -> None:
    if len(data) > limit:
        raise TooLargeError(0, f"its answer exceeds {limit >> 20} MiB")
