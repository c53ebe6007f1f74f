"""Waits only so long for a call that cannot be interrupted, such as one that the kernel holds."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class StillRunning(Exception):
    def __init__(self, thread: threading.Thread) -> None:
        self.thread = thread


def call(work: Callable[[], T], seconds: float | None, name: str) -> T:
    """On a daemon thread, which does not keep the process from ending."""
    results: list[T] = []
    failures: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    thread.join(seconds)
    if failures:
        raise failures[0]
    if not results:
        raise StillRunning(thread)
    return results[0]
