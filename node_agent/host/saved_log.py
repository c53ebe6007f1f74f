"""Splits a saved kernel log into lines, whichever program saved it."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator

from node_agent import files
from node_agent.host.kernel_messages import RECORD_BYTES, continues, is_of_interest

MAX_BYTES = 8 << 20

_Lines = Iterator[tuple[int, str]]

_COLOURS = re.compile(r"(?:\x1b|\^\[)\[[0-9;:]{0,32}[mK]")
# These are a field and the start of a record in the journal's export, verbose and json-pretty.
_FIELD = re.compile(r'\s*(?:(MESSAGE|_TRANSPORT)=(.*)|"(MESSAGE|_TRANSPORT|msg)" ?: (".*"),?)')
_RECORD = re.compile(r"__CURSOR=|(?:data: )?\{$|\S.* \[s=[0-9a-f]{32};")
_JSON_RECORD = re.compile(r'(?:\x1e|data: )?(\{\s*".*\})')


def lines(raw: bytes, is_wanted: Callable[[str], bool] = is_of_interest) -> _Lines:
    """Yield (line number, line) pairs for the lines within the limit that may be of interest."""
    number, message = 0, ""
    for at, line in _unwrapped(_split(raw)):
        # dmesg and the journal indent a message's later lines, which /dev/kmsg escapes.
        if more := continues(message, line):
            message = f"{message}\\x0a{more}"[:RECORD_BYTES]
            continue
        if message:
            yield number, message
        number, message = at, line if is_wanted(line) else ""
    if message:
        yield number, message


def _split(raw: bytes) -> _Lines:
    starts = range(0, min(len(raw), MAX_BYTES), files.CHUNK_BYTES)
    number, rest = 0, ""
    for text in files.decode_chunks(raw[at : at + files.CHUNK_BYTES] for at in starts):
        *whole, rest = (rest + text).split("\n")
        yield from ((at, _plain(line)) for at, line in enumerate(whole, number) if line)
        number, rest = number + len(whole), rest[:RECORD_BYTES]
    if len(raw) <= MAX_BYTES:  # A line that the limit cuts could turn Xid 480 into Xid 48.
        yield number, _plain(rest)


def _plain(line: str) -> str:
    return _COLOURS.sub("", line[:RECORD_BYTES]).strip("\r\0")


def _unwrapped(found: _Lines) -> _Lines:
    """Replace each record of fields by its message, if that is the kernel's. Pass on the rest."""
    record: dict[str, object] = {}
    for number, line in found:
        if field := _FIELD.fullmatch(line):
            record[field[1] or field[3]] = field[2] if field[1] else _json(field[4])
        elif whole := _JSON_RECORD.fullmatch(line):
            parsed = _json(whole[1]) if is_of_interest(line) else None
            record = parsed if isinstance(parsed, dict) else {}
        elif _RECORD.match(line):
            record = {}
        else:
            yield number, line
            continue
        # Only dmesg --json calls it msg, and all of its messages are the kernel's.
        message = record.get("MESSAGE" if record.get("_TRANSPORT") == "kernel" else "msg")
        if isinstance(message, str):
            yield number, message.replace("\n", "\\x0a")
            record = {}


def _json(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None
