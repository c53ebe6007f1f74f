"""Keeps the large answers of several threads from being in memory together."""

import contextlib
import gc
import threading
import time
from collections.abc import Iterator

_SECONDS_TO_USE = 0.2


class LargeAnswers:
    """Lets threads parse in turn, since one answer at the limit takes over 30 MiB."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_thread: int | None = None
        self._used_by = 0.0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until another thread has had time to use its answer and drop it."""
        with self._lock:
            if self._last_thread != threading.get_ident():
                time.sleep(max(0, self._used_by - time.monotonic()))
            gc.collect()  # Failed passes leave cycles, which can hold earlier answers.
            yield
            self._last_thread = threading.get_ident()
            self._used_by = time.monotonic() + _SECONDS_TO_USE
