"""Tells systemd that the service is ready, and that its reconcile loop makes progress."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable

from node_agent.threads import spawn

LOG = logging.getLogger(__name__)


class Systemd:
    """The socket on which systemd listens, if it has started this process."""

    def __init__(self) -> None:
        """Call this before any thread starts.

        oslo.service would remove the variable later, under a thread that reads the environment.
        """
        self._address = os.environ.pop("NOTIFY_SOCKET", "")

    def notify(self, message: bytes) -> None:
        target = "\0" + self._address[1:] if self._address.startswith("@") else self._address
        if target:
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel,
                contextlib.suppress(OSError),
            ):
                channel.sendto(message, socket.MSG_DONTWAIT, target)

    def feed_watchdog(self, overdue: Callable[[], float]) -> None:
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        for_another = os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid())
        if not (self._address and microseconds.isdecimal() and int(microseconds)) or for_another:
            return
        seconds = int(microseconds) / 1e6

        def run() -> None:
            was_stuck = False
            while True:
                stuck = overdue() > seconds
                if not stuck:
                    self.notify(b"WATCHDOG=1")
                elif not was_stuck:
                    LOG.error("A scan of the host is stuck, so the watchdog is no longer fed")
                was_stuck = stuck
                time.sleep(seconds / 4)

        spawn("watchdog", run)
