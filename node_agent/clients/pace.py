"""Spaces out routine requests while a server is crowded, so that a fleet cannot swamp it."""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator

LOG = logging.getLogger(__name__)

CROWDED_SECONDS = 1.0
"""An answer that takes longer than this has waited in the server's queue."""
_TOKEN_SECONDS = 2.0
"""A new token may add this much to one answer, but not to two in a row."""
_PAUSE_PER_SECOND = 60
_FIRST_PAUSE, _LONGEST_PAUSE = 7.5, 60.0
"""The limit doubles with each slow answer in a row, so that a brief queue costs a brief pause."""
_POLL_SECONDS = 0.5
QUICK_SECONDS = 0.075
"""A small read that is answered within this time has met no queue to speak of."""
_PAUSES_FOR_ROOM = (2, 4, 8, 16)
"""The longest pauses after one slow read and the next, as multiples of the start's spread."""
_STEADY_READS = 3
_STEADY_RATIO = 1.25


class Pace:
    """Makes a pause after slow answers, and a longer one the slower they were.

    Each agent sends one request at a time. Without pauses a thousand of them would keep a thousand
    requests queued, and Nova's requests would wait behind those.
    """

    def __init__(self, interval: Callable[[], float]) -> None:
        """No pause is longer than `interval`, the time between two resyncs."""
        self._interval = interval
        self._not_before = self._last_wait = 0.0
        self._spread = 0.0
        self._limit = _FIRST_PAUSE
        self._thread = threading.local()

    def spread_start(self, seconds: float) -> None:
        """Begin with a random pause, since no answer has yet shown whether there is a queue."""
        self._spread = min(seconds, self._interval())
        self._not_before = time.monotonic() + random.random() * self._spread

    def wait_for_room(self, probe: Callable[[], None]) -> None:
        """Put a first start's many requests off, ever longer, until `probe` is answered quickly.

        The wait in a queue varies. So a server whose answers all take as long is merely slow.
        """
        answers: list[float] = []
        for factor in _PAUSES_FOR_ROOM if self._spread else ():
            if self._thread.must_hurry():
                return
            seconds = self._timed(probe)
            if not answers and seconds > QUICK_SECONDS:
                seconds = self._timed(probe)  # The first has also connected, and logged in.
            answers.append(seconds)
            is_steady = max(answers) < _STEADY_RATIO * min(answers)
            if seconds <= QUICK_SECONDS or (is_steady and len(answers) >= _STEADY_READS):
                break
            pause = random.random() * factor * self._spread
            LOG.info(
                "Placement seems crowded, so the first sync waits for %.0f s. "
                "`node-agent sync` ends the wait.",
                pause,
            )
            self._not_before = time.monotonic() + pause
            self._pause()
        self._spread = 0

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
            longest = min(queued * _PAUSE_PER_SECOND, self._limit, self._interval())
            self._limit = min(2 * self._limit, _LONGEST_PAUSE) if queued > 0 else _FIRST_PAUSE
            self._not_before = now + random.random() * longest

    def _pause(self) -> None:
        must_hurry = getattr(self._thread, "must_hurry", None)
        while must_hurry and (left := self._not_before - time.monotonic()) > 0 and not must_hurry():
            time.sleep(min(left, _POLL_SECONDS))

    def _timed(self, request: Callable[[], None]) -> float:
        request()
        return self._last_wait
