"""Spaces out routine requests while a server is crowded, so that a fleet cannot swamp it."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator

CROWDED_SECONDS = 1.0
"""An answer that takes longer than this has waited in the server's queue."""
_TOKEN_SECONDS = 2.0
"""A new token may add this much to one answer, but not to two in a row."""
_PAUSE_PER_SECOND = 60
_LONGEST_PAUSE = 60.0
_POLL_SECONDS = 0.5


class Pace:
    """Makes a pause after slow answers, and a longer one the slower they were.

    Each agent sends one request at a time. Without pauses a thousand of them would keep a thousand
    requests queued, and Nova's requests would wait behind those.
    """

    def __init__(self, interval: Callable[[], float]) -> None:
        """No pause is longer than `interval`, the time between two resyncs."""
        self._interval = interval
        self._not_before = self._last_wait = 0.0
        self._thread = threading.local()

    def spread_start(self, seconds: float) -> None:
        """Begin with a random pause, since no answer has yet shown whether there is a queue."""
        self._not_before = time.monotonic() + random.random() * min(seconds, self._interval())

    @contextlib.contextmanager
    def giving_way(self, unless: Callable[[], bool]) -> Iterator[None]:
        """Let this thread's requests pause. A pause ends as soon as `unless` returns True."""
        self._thread.must_hurry = unless
        try:
            self._pause()  # Here the caller holds no lock that another process could want.
            yield
        finally:
            self._thread.must_hurry = None

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Wrap one request. One that times out counts as a slow answer."""
        self._pause()
        began = time.monotonic()
        try:
            yield
        finally:
            now = time.monotonic()
            wait = now - began
            queued = max(min(wait, self._last_wait), wait - _TOKEN_SECONDS) - CROWDED_SECONDS
            self._last_wait = wait
            longest = min(queued * _PAUSE_PER_SECOND, _LONGEST_PAUSE, self._interval())
            self._not_before = now + random.random() * longest

    def _pause(self) -> None:
        must_hurry = getattr(self._thread, "must_hurry", None)
        while must_hurry and (left := self._not_before - time.monotonic()) > 0 and not must_hurry():
            time.sleep(min(left, _POLL_SECONDS))
