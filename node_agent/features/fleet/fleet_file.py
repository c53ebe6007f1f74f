"""Reads a saved list of Hypervisor objects."""

from collections.abc import Iterator
from typing import Any

import msgspec

from node_agent import files
from node_agent.model.errors import BadInput

MAX_BYTES = 1 << 30
_REMEDY = "Save it with `kubectl get hypervisors -o json > FILE`."


class _List(msgspec.Struct):
    """A Kubernetes List. Its items stay raw: all parsed, they take ten times the file's size."""

    items: list[msgspec.Raw] | None = None


def read(path: str) -> Iterator[dict[str, Any]]:
    """Yield the objects one at a time, from a List, a bare array or a single object."""
    try:
        text = files.read_text(path, MAX_BYTES)
        whole: Any = msgspec.json.decode(text, type=_List | list[msgspec.Raw])
        items: Any = whole.items if isinstance(whole, _List) else whole
        items = [text] if items is None else items
        for number, item in enumerate(items, 1):
            if not _is_hypervisor(document := msgspec.json.decode(item)):
                raise msgspec.DecodeError(f"object {number} is not a Hypervisor with a name")
            yield document
    except OSError as error:
        raise BadInput("BadFleetFile", f"Cannot read {path}: {error.strerror}", _REMEDY) from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"{path} is not a list of Hypervisors in JSON ({error})"
        raise BadInput("BadFleetFile", cause, _REMEDY) from None


def _is_hypervisor(item: object) -> bool:
    if not isinstance(item, dict) or item.get("kind", "Hypervisor") != "Hypervisor":
        return False
    return isinstance(item.get("metadata"), dict) and isinstance(item["metadata"].get("name"), str)
