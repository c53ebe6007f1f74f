"""Checks the fields of a stored document. One of the wrong kind raises TypeError."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

NOTHING = type(None)


def typed(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise TypeError(f"a {type(value).__name__} stands where a {kinds[0].__name__} belongs")
    return value


def strings(values: Any) -> list[str]:
    return [typed(value, str) for value in typed(values, list)]


def counts(values: Any) -> dict[str, int]:
    return {name: typed(count, int) for name, count in typed(values, dict).items()}


def optional(value: Any, convert: Callable[[Any], T]) -> T | None:
    return None if value is None else convert(value)
