"""Does the service's work that touches every card, so that no card's event has to wait for it."""

import logging
import math
import random
import threading
import time

from node_agent.agent.agent import Agent
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

_JITTER = 0.1


class Poller:
    """Polls the cards' vitals and reads the whole host. The loop's next scan uses the result."""

    def __init__(self, agent: Agent) -> None:
        self.expected_by = math.inf
        """The monotonic time by which it should have gone round."""
        self._agent = agent
        self._requests = agent.scanner.requests
        self._resync_asked = threading.Event()
        self._resync_read = threading.Event()
        self._reading_seconds = 0.0

    def start(self) -> None:
        spawn("poller", self._run)

    def resync(self) -> None:
        self._resync_asked.set()
        self._requests.for_whole_host()

    def take_resync(self) -> bool:
        """Return whether sysfs has been read for a resync since the last call."""
        was_read = self._resync_read.is_set()
        if was_read:
            self._resync_read.clear()
        return was_read

    def take_reading_seconds(self) -> float:
        """Return how long the last reading of the whole host took, or 0 if that has been taken."""
        seconds = self._reading_seconds
        self._reading_seconds = 0.0
        return seconds

    def _run(self) -> None:
        # Hosts that start together would otherwise resync together for a long time.
        resync_at = self._next_resync(spread=0.9)
        poll_at = self._next_poll()
        while True:
            self.expected_by = math.inf
            pause = min(resync_at, poll_at) - time.monotonic()
            is_asked = self._requests.whole_host.wait(max(pause, 0))
            self.expected_by = now = time.monotonic()
            is_resync = self._resync_asked.is_set() or now >= resync_at
            if is_resync:
                self._resync_asked.clear()
                resync_at = self._next_resync()
            try:
                if is_asked or is_resync:
                    self._read_whole_host(is_resync)
                if now >= poll_at:
                    poll_at = self._next_poll()
                    self._agent.sources.poll(self._requests)
            except Exception:
                LOG.exception("Reading the host failed unexpectedly")

    def _read_whole_host(self, is_resync: bool) -> None:
        began = time.monotonic()
        try:
            self._agent.scanner.read_ahead()
        finally:  # The other sources are read, whatever has become of sysfs.
            self._reading_seconds = time.monotonic() - began
            if is_resync:
                self._resync_read.set()
            self._requests.for_source("sysfs")

    def _next_poll(self) -> float:
        return time.monotonic() + self._agent.settings.health.interval

    def _next_resync(self, spread: float = _JITTER) -> float:
        interval = self._agent.settings.discovery.interval
        return time.monotonic() + interval * random.uniform(1 - spread, 1)
