"""Turns any number of events into a few looks, without delaying the first."""

import threading
import time

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class Trigger:
    """Many threads may pull it; one waits."""

    def __init__(self) -> None:
        self._pulled = threading.Event()
        self._pause = _FIRST_PAUSE
        self._quiet_until = 0.0

    def pull(self) -> None:
        self._pulled.set()

    def wait(self, timeout: float | None = None) -> bool:
        """False on a timeout. While events keep coming, each pause is twice the last."""
        if not self._pulled.wait(timeout):
            return False
        remaining = self._quiet_until - time.monotonic()
        if remaining > 0:
            time.sleep(remaining)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        else:
            self._pause = _FIRST_PAUSE
        # Cleared before the look, so that an event during it brings another.
        self._pulled.clear()
        self._quiet_until = time.monotonic() + self._pause
        return True
