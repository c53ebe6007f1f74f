"""Keeps a pure function's last result, so that an event on one card costs only that card's share.

A result is used again only for the very same argument objects. They are frozen, and a scan keeps
the objects of whatever it has not read again, so no result can go stale. Equality would not do:
it leaves out a card's vitals. Nobody may change a result.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_is_bypassed = ContextVar("is_bypassed", default=False)


def per_card(function: F) -> F:
    """Keep one result for each card. The function's first argument is the Gpu."""
    return _keeping(function, operator.attrgetter("address"))


def per_host(function: F) -> F:
    """Keep one result, of a function whose inputs seldom change."""
    return _keeping(function, lambda _: None)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Work everything out whole on this thread, and leave the kept results as they are."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def _keeping(function: F, key_of: Callable[[Any], Hashable]) -> F:
    kept: dict[Hashable, tuple[tuple[object, ...], object]] = {}

    @functools.wraps(function)
    def keeping(*arguments: object) -> object:
        if _is_bypassed.get():
            return function(*arguments)
        key = key_of(arguments[0])
        last = kept.get(key)
        if last and all(map(operator.is_, last[0], arguments)):
            return last[1]
        result = function(*arguments)
        kept[key] = arguments, result
        return result

    return cast(F, keeping)
