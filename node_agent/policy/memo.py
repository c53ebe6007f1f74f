"""Keeps a pure function's last result, so that an event on one card costs only that card's share.

A result is used again only for the same arguments. They are frozen, and a scan keeps the objects of
whatever has not changed, so no result can go stale. Nobody may change a result.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_is_bypassed = ContextVar("is_bypassed", default=False)


def per_card(function: F) -> F:
    """Keep one result for each card. The function's first argument is the Gpu or its record.

    Tuples, frozensets and strings need only be equal, and all else must be the very same object.
    So never put a Gpu into a tuple: its equality leaves out its vitals.
    """
    return _keeping(function, operator.attrgetter("address"), _is_same_value)


def per_host(function: F) -> F:
    """Keep one result, for as long as the arguments are the very same objects."""
    return _keeping(function, lambda _: None, operator.is_)


def unless_equal(new: T, earlier: T | None) -> T:
    """Return `new`, or `earlier` if that is equal, so that what is kept for it still applies."""
    return earlier if earlier is not None and earlier == new else new


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Work everything out whole on this thread, and leave the kept results as they are."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def _is_same_value(one: object, other: object) -> bool:
    return one is other or (isinstance(one, (tuple, frozenset, str)) and one == other)


def _keeping(
    function: F, key_of: Callable[[Any], Hashable], is_same: Callable[[object, object], bool]
) -> F:
    kept: dict[Hashable, tuple[tuple[object, ...], object]] = {}

    @functools.wraps(function)
    def keeping(*arguments: object) -> object:
        if _is_bypassed.get():
            return function(*arguments)
        key = key_of(arguments[0])
        last = kept.get(key)
        if last and all(map(is_same, last[0], arguments)):
            return last[1]
        result = function(*arguments)
        kept[key] = arguments, result
        return result

    return cast(F, keeping)
