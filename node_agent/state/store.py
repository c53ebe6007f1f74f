"""Keeps the state on disk: atomic writes, under one lock for the service and the commands."""

import contextlib
import copy
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from node_agent.model.errors import AgentError, Refused
from node_agent.model.lifecycle import Decommission
from node_agent.state import locks, record
from node_agent.state.files import CorruptError, reporting
from node_agent.state.locks import Lock
from node_agent.state.record import State

LOG = logging.getLogger(__name__)

STATE_FILE = "state.json"
DECOMMISSIONED_FILE = "decommissioned"
"""Empty. Losing the state must not put a host that has left back on offer."""
LOCK_SECONDS = 10.0

_CONSEQUENCE = "Earlier faults are forgotten, and earlier traits and reservations are not removed"


class Store(Protocol):
    def read(self) -> State: ...

    def update(self) -> AbstractContextManager[State]:
        """Saves the state if the block changed it. Call no server or libvirt inside it."""

    def warnings(self) -> tuple[str, ...]: ...

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        """Keeps other threads and processes from the same work. The state stays free."""


class DiskStore:
    def __init__(self, folder: str, sysroot: str, lock_seconds: float = LOCK_SECONDS) -> None:
        self._folder = Path(folder)
        self._file = record.state_file(self._folder / STATE_FILE)
        self._sysroot = sysroot
        self._lock = Lock("lock", lock_seconds, self._lock_held)
        self._lock_path = self._folder / self._lock.file

    def read(self) -> State:
        with reporting(self._folder), contextlib.suppress(CorruptError):
            if state := self._load():
                return state
        with self.update() as state:
            return state

    @contextlib.contextmanager
    def update(self) -> Iterator[State]:
        with self.exclusively(self._lock), reporting(self._folder):
            stored = self._load_or_set_aside()
            state = self._load() or State(self._sysroot)  # A second copy, for the block to change.
            marker = self._folder / DECOMMISSIONED_FILE
            if stored is None and marker.exists():
                state.lifecycle.decommission = Decommission.DONE
            yield state
            state.drop_empty_entries()
            if state != stored:
                self._file.write(state)
                # A lock file that is not empty shows that there has been a state.
                os.truncate(self._lock_path, 1)
                if state.lifecycle.decommission is None:
                    marker.unlink(missing_ok=True)
                elif not marker.exists():
                    marker.touch()

    def warnings(self) -> tuple[str, ...]:
        return self._file.warnings(_CONSEQUENCE)

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        return locks.holding(self._folder, lock)

    def copy_for_dry_run(self) -> "MemoryStore":
        """Touches nothing on disk. Another sysroot's state says nothing about this one."""
        with reporting(self._folder), contextlib.suppress(CorruptError, Refused):
            if state := self._load():
                return MemoryStore(state)
        return MemoryStore(State(self._sysroot))

    def _load(self) -> State | None:
        state = self._file.load()
        if state and state.sysroot != self._sysroot:
            raise Refused(
                "StateOfAnotherSysroot",
                f"The state in {self._folder} belongs to the sysroot {state.sysroot}, not to "
                f"{self._sysroot}",
                "Give this sysroot its own [DEFAULT] state_path, or use --dry-run.",
            )
        return state

    def _load_or_set_aside(self) -> State | None:
        try:
            state = self._load()
        except CorruptError:
            self._file.set_aside()
            os.truncate(self._lock_path, 0)
            return None
        if state is None and self._lock_path.stat().st_size:
            LOG.warning("The state file %s is lost. %s.", self._file.path, _CONSEQUENCE)
        return state

    def _lock_held(self) -> AgentError:
        return Refused(
            "StateLocked",
            f"{self._lock_path} has been held for {self._lock.seconds:g} s",
            "Find the holder with `lslocks`, and try again when it has ended.",
        )


class MemoryStore:
    def __init__(self, state: State) -> None:
        self._state = state
        self._lock = threading.Lock()

    def read(self) -> State:
        return copy.deepcopy(self._state)

    @contextlib.contextmanager
    def update(self) -> Iterator[State]:
        with self._lock:
            state = self.read()
            yield state
            self._state = state

    def warnings(self) -> tuple[str, ...]:
        return ()

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        return contextlib.nullcontext()
