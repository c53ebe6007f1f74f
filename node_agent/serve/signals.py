"""Keeps the main thread waiting, and its signal handlers running."""

import functools
import os
import signal
from typing import NoReturn


def wait_for_ever() -> NoReturn:
    """Block, waking for each signal. signal.pause() would miss one sent to another thread."""
    while True:
        os.read(_wakeups(), 64)


@functools.cache
def _wakeups() -> int:
    """Return the signal wake-up pipe. It is cached, since the wait restarts after each SIGHUP."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader
