"""Keeps the main thread waiting, and its signal handlers running."""

import functools
import os
import signal
from typing import NoReturn


def wait_for_ever() -> NoReturn:
    """Not signal.pause(), which sleeps on when the kernel gives a signal to another thread."""
    while True:
        os.read(_wakeups(), 64)


@functools.cache
def _wakeups() -> int:
    """Made once, though the wait begins anew after each SIGHUP."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader
