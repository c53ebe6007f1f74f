"""Parses the tags that device_spec and alias share. An invalid one raises ValueError."""

import json
import re
from typing import Any

_BOOLEANS = dict.fromkeys(("1", "t", "true", "on", "y", "yes"), True) | dict.fromkeys(
    ("0", "f", "false", "off", "n", "no"), False
)


def parse_json(value: str) -> Any:
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON ({error.msg} at character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None


def text(tags: dict[str, Any], key: str) -> str | None:
    value = tags.get(key)
    if key in tags and not isinstance(value, str):
        raise ValueError(f"has a {key} that is not a string")
    return value


def boolean(tags: dict[str, Any], key: str) -> bool | None:
    if tags.get(key) is None:
        return None
    word = str(tags[key]).strip().lower()
    if word not in _BOOLEANS:
        raise ValueError(f"has a {key} that is neither yes nor no")
    return _BOOLEANS[word]


def resource_class(tags: dict[str, Any]) -> str | None:
    import os_resource_classes

    name = (text(tags, "resource_class") or "").upper()
    return (name if name in os_resource_classes.STANDARDS else _custom(name)) if name else None


def traits(tags: dict[str, Any]) -> frozenset[str]:
    import os_traits  # It takes 25 ms, which `discover` need not spend.

    listed = text(tags, "traits")
    standard, others = os_traits.check_traits(listed.split(",")) if listed else ((), ())
    return frozenset((*standard, *(_custom(name.upper()) for name in others)))


def _custom(name: str) -> str:
    return name if name.startswith("CUSTOM_") else "CUSTOM_" + re.sub(r"[^0-9A-Z]+", "_", name)
