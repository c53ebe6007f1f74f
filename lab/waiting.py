"""Waits for something to become true."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(probe: Callable[[], T | None], timeout: float = 60, pause: float = 0.05) -> T:
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        if time.monotonic() > deadline:
            code = getattr(probe, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(probe)
            raise TimeoutError(f"still not true after {timeout:g} s: {where}")
        time.sleep(pause)
    return result
