"""Collects what the events ask the service to read, and paces its scans."""

import math
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from node_agent.host.scan import buses_of
from node_agent.model.pci import PciAddress
from node_agent.threads import Debounce, Trigger


@dataclass(frozen=True, slots=True)
class Scope:
    """The part of sysfs that a scan reads. It takes the rest from the scan before."""

    functions: frozenset[PciAddress] = frozenset()
    is_whole: bool = False

    @classmethod
    def of(cls, functions: Iterable[PciAddress]) -> "Scope":
        return cls(frozenset(functions))


WHOLE_HOST = Scope(is_whole=True)


class ScanRequests:
    """Wakes the service's loop. Any thread may ask for a scan.

    Each card and each source is debounced by itself, so a burst on one delays no other's event.
    """

    def __init__(self) -> None:
        self.whole_host = Trigger()
        """The poller waits for it, so that the loop serves other events while sysfs is read."""
        self._changed = threading.Condition()
        self._functions: set[PciAddress] = set()
        self._subjects: set[str] = set()
        """The buses and the sources whose events have not been served yet."""
        self._debounces: dict[str, Debounce] = {}

    def for_whole_host(self) -> None:
        """Ask for a scan, since anything may have changed."""
        self.whole_host.pull()

    def for_function(self, function: PciAddress | None) -> None:
        """Ask for a scan of this PCI function's card, or of the whole host if none is named."""
        if function:
            self._add(buses_of([function]), [function])
        else:
            self.for_whole_host()

    def for_source(self, name: str, functions: Collection[PciAddress] = ()) -> None:
        """Ask for a scan with this source's news, which reads no cards but these functions'."""
        self._add(buses_of(functions) or [name], functions)

    def take(self, timeout: float) -> Scope | None:
        """Wait until a request is due, and return the scan to make, or None on timeout."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while (due_at := self._due_at()) > (now := time.monotonic()):
                if now >= deadline:
                    return None
                self._changed.wait(min(due_at, deadline) - now)
            scope = Scope.of(self._functions)
            for subject in self._subjects:
                self._debounces[subject].note_served()
            self._subjects.clear()
            self._functions.clear()
            return scope

    def _add(self, subjects: Iterable[str], functions: Iterable[PciAddress] = ()) -> None:
        with self._changed:
            self._functions.update(functions)
            for subject in set(subjects) - self._subjects:
                self._subjects.add(subject)
                self._debounces.setdefault(subject, Debounce()).note_event()
            self._changed.notify()

    def _due_at(self) -> float:
        quiet_ends = (self._debounces[subject].quiet_until for subject in self._subjects)
        return min(quiet_ends, default=math.inf)
