"""Reads libvirt on a thread of its own, so that a hung daemon holds up nothing else."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

from node_agent.host.libvirt.source import LibvirtSource
from node_agent.model.virt import LibvirtReading, LibvirtStatus
from node_agent.policy.classify import GpuRules
from node_agent.threads import StillRunning, Trigger, call_with_timeout, spawn

LOG = logging.getLogger(__name__)

_RECONNECT_SECONDS = 2.0


def read_once(uris: Sequence[str], rules: GpuRules, timeout: float) -> LibvirtReading:
    source = LibvirtSource(uris)

    def read() -> LibvirtReading:
        with contextlib.closing(source):
            return source.read(rules)

    try:
        return call_with_timeout(read, timeout, "libvirt")
    except StillRunning:
        return _timed_out(source, timeout)


class LibvirtWatcher:
    def __init__(
        self,
        uris: Sequence[str],
        rules: Callable[[], GpuRules],
        timeout: float,
        wake: Callable[[], None],
    ) -> None:
        self._source = LibvirtSource(uris, self._on_event)
        self._rules = rules
        self._timeout = timeout
        self._wake = wake
        self._trigger = Trigger()
        self._reading: LibvirtReading | None = None
        self._first_reading = threading.Event()
        self._deadline: float | None = None

    def start(self) -> None:
        self._deadline = time.monotonic() + self._timeout
        spawn("libvirt", self._run)

    def look_again(self) -> None:
        self._trigger.pull()

    def latest(self) -> LibvirtReading:
        """Waits only for the very first reading, so that a restart publishes no false alarm."""
        deadline = self._deadline
        if deadline is not None:
            self._first_reading.wait(max(0, deadline - time.monotonic()))
        reading, deadline = self._reading, self._deadline
        if reading is None or (deadline is not None and time.monotonic() >= deadline):
            return _timed_out(self._source, self._timeout)
        return reading

    def _on_event(self) -> None:
        self._trigger.pull()
        self._wake()

    def _run(self) -> None:
        while True:
            self._deadline = deadline = time.monotonic() + self._timeout
            # A read that hangs cannot say so itself.
            alarm = threading.Timer(self._timeout, self._wake)
            alarm.daemon = True
            alarm.start()
            try:
                reading = self._source.read(self._rules())
            except Exception as error:
                LOG.exception("Reading libvirt failed unexpectedly")
                reading = self._source.failure(repr(error))
            alarm.cancel()
            news = self._reading not in (None, reading) or time.monotonic() >= deadline
            self._reading, self._deadline = reading, None
            self._first_reading.set()
            if news:
                self._wake()
            down = reading.status is LibvirtStatus.UNREACHABLE
            self._trigger.wait(_RECONNECT_SECONDS if down else None)


def _timed_out(source: LibvirtSource, timeout: float) -> LibvirtReading:
    return source.failure(f"no answer within {timeout:g} s")
