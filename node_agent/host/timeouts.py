"""Gives up on a device whose sysfs files do not answer. Such a read cannot be interrupted."""

import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

from node_agent.threads import StillRunning, call_with_timeout

T = TypeVar("T")

SECONDS = 3.0

_hanging: dict[Hashable, threading.Thread] = {}


def read(device: Hashable, work: Callable[[], T]) -> T:
    """Return `work()`, or raise TimeoutError.

    While an earlier read of the device still hangs, this fails at once, since each costs a thread.
    """
    if (earlier := _hanging.get(device)) and earlier.is_alive():
        raise TimeoutError
    _hanging.pop(device, None)
    try:
        return call_with_timeout(work, SECONDS, "sysfs")
    except StillRunning as late:
        _hanging[device] = late.thread
        raise TimeoutError from None
