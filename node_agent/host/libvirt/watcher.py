"""Reads libvirt on a thread of its own, so that a hung daemon holds up nothing else."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence, Set

from node_agent.host.libvirt.source import LibvirtSource
from node_agent.model.pci import PciAddress
from node_agent.model.virt import LibvirtReading, LibvirtStatus
from node_agent.policy.classify import GpuRules
from node_agent.policy.guest_events import changed_functions
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_RECONNECT_SECONDS = 2.0
_CLOSING_SECONDS = 1.0


class LibvirtWatcher:
    """Keeps one connection to libvirt, and the latest reading from it."""

    def __init__(self, uris: Sequence[str], rules: Callable[[], GpuRules], timeout: float) -> None:
        self._uris = uris
        self._source = LibvirtSource(uris)
        self._rules = rules
        self._timeout = timeout
        self._wake: Callable[[Set[PciAddress] | None], None] | None = None
        self._trigger = Trigger()
        self._done = threading.Condition()
        self._thread: threading.Thread | None = None
        self._reading: LibvirtReading | None = None
        self._began = -math.inf
        """The time at which the read behind the latest reading began."""
        self._deadline = math.inf
        self._reconnect = self._closing = False

    def follow(self, wake: Callable[[Set[PciAddress] | None], None]) -> None:
        """Subscribe to libvirt's events, and call `wake` for every new reading.

        It gets the PCI functions that may have changed in sysfs too, or None if any may have.
        """
        self._wake = wake
        self._source = LibvirtSource(self._uris, self._on_event)
        self.ask()

    def ask(self) -> None:
        """Request a new reading, without waiting for it."""
        if self._thread:
            self._trigger.pull()
        else:
            self._deadline = time.monotonic() + self._timeout
            self._thread = spawn("libvirt", self._run)

    def read_anew(self) -> None:
        """Request a new reading, and wait for it until the timeout."""
        asked = time.monotonic()
        self._reconnect = True  # A connection caches the capabilities and the non-GPU devices.
        self.ask()
        with self._done:
            if not self._done.wait_for(lambda: self._began >= asked, self._timeout):
                self._deadline = min(self._deadline, time.monotonic())

    def latest(self) -> LibvirtReading:
        """Return the latest reading. Wait for the first, so that a restart raises no alarm."""
        with self._done:
            if self._reading is None:
                self._done.wait(min(self._deadline - time.monotonic(), self._timeout))
            if self._reading is None or time.monotonic() >= self._deadline:
                return self._source.failure(f"no answer within {self._timeout:g} s")
            return self._reading

    def close(self) -> None:
        self._closing = True
        self._trigger.pull()
        if self._thread and self._deadline == math.inf:
            self._thread.join(_CLOSING_SECONDS)

    def _on_event(self, node_device: str | None) -> None:
        self._trigger.pull()
        # The new reading tells of guests and mdevs, but leaves most other devices out.
        if node_device and not node_device.startswith("mdev_"):
            function = PciAddress.from_node_device(node_device)
            self._notify({function} if function else None)

    def _notify(self, functions: Set[PciAddress] | None = frozenset()) -> None:
        if self._wake:
            self._wake(functions)

    def _run(self) -> None:
        while not self._closing:
            began = time.monotonic()
            self._deadline = began + self._timeout
            reading = self._read()
            with self._done:
                earlier = self._reading
                changed = earlier not in (None, reading) or time.monotonic() >= self._deadline
                self._reading, self._began, self._deadline = reading, began, math.inf
                self._done.notify_all()
            if changed:
                self._notify(changed_functions(earlier.view if earlier else None, reading.view))
            down = self._wake and reading.status is LibvirtStatus.UNREACHABLE
            self._trigger.wait(_RECONNECT_SECONDS if down else None)
        self._source.close()

    def _read(self) -> LibvirtReading:
        alarm = threading.Timer(self._timeout, self._notify)  # A hung read cannot report itself.
        alarm.daemon = True
        alarm.start()
        try:
            if self._reconnect:
                self._reconnect = False
                self._source.close()
            return self._source.read(self._rules())
        except Exception as error:
            LOG.exception("Reading libvirt failed unexpectedly")
            return self._source.failure(repr(error))
        finally:
            alarm.cancel()
