"""Feeds systemd's watchdog for as long as the reconcile loop makes progress."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable

from node_agent.threads import spawn

LOG = logging.getLogger(__name__)


def feed(overdue: Callable[[], float]) -> None:
    """Start feeding the watchdog.

    Call this before oslo.service launches and unsets NOTIFY_SOCKET.
    """
    address, microseconds = os.environ.get("NOTIFY_SOCKET"), os.environ.get("WATCHDOG_USEC", "")
    for_another = os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid())
    if not address or not microseconds.isdecimal() or not int(microseconds) or for_another:
        return
    target = "\0" + address[1:] if address.startswith("@") else address
    seconds = int(microseconds) / 1e6

    def run() -> None:
        was_stuck = False
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            while True:
                stuck = overdue() > seconds
                if not stuck:
                    with contextlib.suppress(OSError):
                        channel.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, target)
                elif not was_stuck:
                    LOG.error("A scan of the host is stuck, so the watchdog is no longer fed")
                was_stuck = stuck
                time.sleep(seconds / 4)

    spawn("watchdog", run)
