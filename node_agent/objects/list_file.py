"""Reads a saved list of Hypervisors, Evictions and Leases, with one in memory at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from node_agent import files
from node_agent.model.errors import BadInput

MAX_BYTES = 512 << 20
MAX_OBJECT_BYTES = 2 << 20
MOST_HOSTS = 25_000
KINDS = ("Hypervisor", "Eviction", "Lease")

_REMEDY = "Save it with `kubectl get hypervisors -o json > FILE`, or with `node-agent status`."
_SPACE = re.compile(r"[ \t\r\n]*")
_MOST_FIELDS = 100


def read(path: str, limit: int = MAX_BYTES) -> Iterator[dict[str, Any]]:
    """Yield the objects one at a time, from a List, a bare array or a single object."""
    try:
        text = _JsonStream(files.decode_chunks(files.read_chunks(path, limit)))
        seen = Counter[str]()
        for number, item in enumerate(_items(text), 1):
            if not _is_known(item):
                raise ValueError(f"object {number} is not a Hypervisor with a name")
            seen[kind := item.get("kind", KINDS[0])] += 1
            if seen[kind] > MOST_HOSTS:
                what = "hosts" if kind == KINDS[0] else f"{kind}s"
                raise files.TooLargeError(0, f"it has more than {MOST_HOSTS:,} {what}")
            yield item
    except files.TooLargeError as error:
        remedy = "Save only the hosts that matter, as with `kubectl get hypervisors -l LABEL`."
        raise BadInput("BadFleetFile", f"Cannot read {path}: {error.strerror}", remedy) from None
    except OSError as error:
        raise BadInput("BadFleetFile", f"Cannot read {path}: {error.strerror}", _REMEDY) from None
    except (ValueError, RecursionError) as error:
        cause = f"{path} is not a list of Hypervisors in JSON ({error})"
        raise BadInput("BadFleetFile", cause, _REMEDY) from None


class _JsonStream:
    """A window on a JSON text, from which punctuation and whole values are taken."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._text, self._at, self._lines_before = "", 0, 0
        self._decoder = json.JSONDecoder()
        self.taken = 0
        """How many characters the values so far have had."""

    def peek(self) -> str:
        """Return the next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._extend(1):
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def expect(self, mark: str) -> None:
        if not self.skip(mark):
            raise self._malformed(f"Expecting {repr(mark) if mark else 'the end'}", self._at)

    def members(self, end: str) -> Iterator[None]:
        """Pause at each member of the array or object that has been opened, until its `end`."""
        if not self.skip(end):
            yield
            while self.skip(","):
                yield
            self.expect(end)

    def value(self) -> Any:
        self.peek()
        while True:
            held = len(self._text) - self._at
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error well before the window's end is not the window's doing.
                is_cut = len(self._text) - error.pos < 16 or error.msg.startswith("Unterminated")
                if is_cut and held > MAX_OBJECT_BYTES:
                    raise _object_too_large() from None
                if not (is_cut and self._extend(min(2 * held, MAX_OBJECT_BYTES + 1))):
                    raise self._malformed(error.msg, error.pos) from None
                continue
            if end - self._at > MAX_OBJECT_BYTES:
                raise _object_too_large()
            # A number near the window's end may go on, as 1.5e- does.
            if end + 2 < len(self._text) or not self._extend(held + 1):
                self.taken += end - self._at
                self._at = end
                return value

    def _extend(self, size: int) -> bool:
        """Read on until the window has `size` characters. Return whether there were any more."""
        pieces = [self._text[self._at :]]
        held = before = len(pieces[0])
        for chunk in self._chunks:
            pieces.append(chunk)
            if (held := held + len(chunk)) >= size:
                break
        if held > before:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join(pieces), 0
        return held > before

    def _malformed(self, cause: str, at: int) -> ValueError:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return ValueError(f"line {line}: {cause}")


def _items(text: _JsonStream) -> Iterator[Any]:
    if text.skip("["):
        yield from (text.value() for _ in text.members("]"))
    else:
        text.expect("{")
        yield from _items_of_object(text)
    text.expect("")


def _items_of_object(text: _JsonStream) -> Iterator[Any]:
    """Yield a List's items, or the object itself if it has none."""
    fields, is_list = {}, False
    for count, _ in enumerate(text.members("}")):
        name = text.value()
        if not isinstance(name, str) or count > _MOST_FIELDS:
            raise ValueError("it is neither a List nor a Hypervisor")
        text.expect(":")
        if name == "items" and text.skip("["):
            is_list = True
            yield from (text.value() for _ in text.members("]"))
        elif is_list:
            text.value()
        else:
            fields[name] = text.value()
            if text.taken > MAX_OBJECT_BYTES:
                raise _object_too_large()
    if not is_list:
        yield fields


def _object_too_large() -> OSError:
    return files.TooLargeError(0, f"an object in it is larger than {MAX_OBJECT_BYTES >> 20} MiB")


def _is_known(item: object) -> bool:
    if not isinstance(item, dict) or item.get("kind", KINDS[0]) not in KINDS:
        return False
    return isinstance(item.get("metadata"), dict) and isinstance(item["metadata"].get("name"), str)
