"""Starts the agent's threads, and lets them wake each other and share values."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

A = TypeVar("A")
T = TypeVar("T")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


def spawn(name: str, work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread, so that one that is stuck in a call cannot block the exit."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


class StillRunning(Exception):
    """A call has not returned in time. Its thread goes on, since it cannot be interrupted."""

    def __init__(self, thread: threading.Thread) -> None:
        self.thread = thread


def start(work: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # Else whoever waits for it would wait for ever.
            outcome.set_exception(error)

    return spawn(name, run), outcome


def call_with_timeout(work: Callable[[], T], seconds: float | None, name: str) -> T:
    """Run `work` on a thread of its own, and return its result or raise its error."""
    thread, outcome = start(work, name)
    thread.join(seconds)
    if not outcome.done():
        raise StillRunning(thread)
    return outcome.result()


def side_by_side(name: str, work: Callable[[A], T], items: Iterable[A]) -> list[T]:
    """Work on each item in a thread of its own. Wait for all, and raise the first error."""
    started = [start(functools.partial(work, each), name) for each in items]
    for thread, _ in started:
        thread.join()
    return [outcome.result() for _, outcome in started]


def read_ahead(name: str, items: Iterator[T]) -> Iterator[T]:
    """Yield the items, while a thread fetches the next one."""

    def fetch() -> list[T]:
        return list(itertools.islice(items, 1))

    fetched = fetch()
    while fetched:
        _, coming = start(fetch, name)
        yield fetched.pop()
        fetched = coming.result()


class Debounce:
    """Spaces out the work for a burst of events. The pause doubles for as long as they continue."""

    def __init__(self) -> None:
        self.quiet_until = 0.0
        """The monotonic time before which the next event is not served."""
        self._pause = _FIRST_PAUSE

    def note_event(self) -> None:
        """Take note of the first event since the last were served."""
        is_in_burst = time.monotonic() < self.quiet_until
        self._pause = min(2 * self._pause, _LONGEST_PAUSE) if is_in_burst else _FIRST_PAUSE

    def note_served(self) -> None:
        self.quiet_until = time.monotonic() + self._pause


class Trigger:
    """Wakes one waiting thread. A burst of pulls is debounced, but the first wakes it at once."""

    def __init__(self) -> None:
        self._pulled = threading.Event()
        self._debounce = Debounce()

    def pull(self) -> None:
        self._pulled.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for a pull, and return False on timeout."""
        if not self._pulled.wait(timeout):
            return False
        self._debounce.note_event()
        time.sleep(max(self._debounce.quiet_until - time.monotonic(), 0))
        # Clear it before the caller works, so that a pull during that work is not lost.
        self._pulled.clear()
        self._debounce.note_served()
        return True


class Latest(Generic[T]):
    """A value that one thread sets and others read or subscribe to. It is None until it is set."""

    def __init__(self) -> None:
        self.value: T | None = None
        self.tried = threading.Event()
        """Set after the first attempt to get the value, even if that failed."""
        self._known = threading.Event()
        self._listeners: list[tuple[Callable[[], None], bool]] = []

    def subscribe(self, listener: Callable[[], None], even_if_same: bool = False) -> None:
        self._listeners.append((listener, even_if_same))

    def wait(self) -> T:
        self._known.wait()
        assert self.value is not None
        return self.value

    def set(self, value: T) -> None:
        changed, self.value = value != self.value, value
        self._known.set()
        self.tried.set()
        for listener, even_if_same in self._listeners:
            if changed or even_if_same:
                listener()
