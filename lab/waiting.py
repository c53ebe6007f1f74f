"""Waits for something to become true."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from inotify_simple import INotify, flags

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


@contextlib.contextmanager
def new_lines(log: Path, timeout: float = 30) -> Iterator[Iterator[str]]:
    """Yield the lines that are added to a log from now on, each as soon as it is written.

    Polling would add its pause to a measured time, and take processor time from what is measured.
    """
    with INotify() as events, log.open() as file:
        events.add_watch(log, flags.MODIFY)
        file.seek(0, 2)

        def follow() -> Iterator[str]:
            while events.read(timeout=int(timeout * 1000)):
                yield from file.readlines()
            raise TimeoutError(f"nothing was added to {log} for {timeout:g} s")

        yield follow()
