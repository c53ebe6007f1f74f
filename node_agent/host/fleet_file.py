"""Reads a saved list of Hypervisor objects, one object at a time."""

import json
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from node_agent.model.errors import BadInput

MAX_BYTES = 1 << 30

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_REMEDY = "Save it with `kubectl get hypervisors -o json > FILE`."


def read(path: str) -> Iterator[dict[str, Any]]:
    """A List, a bare array, or a single object."""
    text = _Text(_load(path))
    try:
        for item in text.objects():
            if not _is_hypervisor(item):
                raise text.error("this is not a Hypervisor with a name")
            yield item
    except (json.JSONDecodeError, RecursionError) as error:
        detail = (
            f"line {error.lineno}: {error.msg}" if isinstance(error, ValueError) else "too deep"
        )
        cause = f"{path} is not a list of Hypervisors in JSON ({detail})"
        raise BadInput("BadFleetFile", cause, _REMEDY) from None


def _load(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            raw = bytearray()
            while chunk := file.read(1 << 20):
                raw += chunk
                if len(raw) > MAX_BYTES:
                    raise OSError(0, f"it is larger than {MAX_BYTES >> 30} GiB")
    except OSError as error:
        raise BadInput("BadFleetFile", f"Cannot read {path}: {error.strerror}", _REMEDY) from None
    return raw.decode(json.detect_encoding(raw), errors="replace")


def _is_hypervisor(item: object) -> bool:
    if not isinstance(item, dict) or item.get("kind", "Hypervisor") != "Hypervisor":
        return False
    return isinstance(item.get("metadata"), dict) and isinstance(item["metadata"].get("name"), str)


class _Text:
    """Parsed whole, a large fleet would take ten times the size of its file."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def objects(self) -> Iterator[Any]:
        if self._skip("["):
            yield from self._items()
        elif self._skip("{"):
            if (single := (yield from self._fields())) is not None:
                yield single
        else:
            raise self.error("it starts with neither { nor [")
        self._skip("")
        if self._at < len(self._text):
            raise self.error("more follows the end")

    def error(self, problem: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(problem, self._text, self._at)

    def _fields(self) -> Generator[Any, None, dict[str, Any] | None]:
        """Yields a list's items. Returns the object itself if it is no list."""
        fields, is_list = {}, False
        for _ in self._until("}"):
            name = self._value()
            if not (isinstance(name, str) and self._skip(":")):
                raise self.error("a name and a colon belong here")
            if name == "items" and self._skip("["):
                is_list = True
                yield from self._items()
            else:
                fields[name] = self._value()
        return None if is_list else fields

    def _items(self) -> Iterator[Any]:
        return (self._value() for _ in self._until("]"))

    def _until(self, end: str) -> Iterator[None]:
        first = True
        while not self._skip(end):
            if not (first or self._skip(",")):
                raise self.error(f"a comma or {end} belongs here")
            first = False
            yield

    def _value(self) -> Any:
        self._skip("")
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise self.error("a number is too long") from None
        return value

    def _skip(self, token: str) -> bool:
        space = _SPACE.match(self._text, self._at)
        assert space
        found = self._text.startswith(token, space.end())
        self._at = space.end() + found * len(token)
        return found
