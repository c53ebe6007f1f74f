"""Keeps the state on disk: atomic writes, under one lock for the service and the commands."""

import contextlib
import copy
import fcntl
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from node_agent.model.errors import AgentError, Refused
from node_agent.model.lifecycle import Decommission
from node_agent.state import record
from node_agent.state.files import CorruptError, StateFile, give_to_owner_of_folder, reporting
from node_agent.state.record import State

LOG = logging.getLogger(__name__)

STATE_FILE = "state.json"
LOCK_FILE = "lock"
DECOMMISSIONED_FILE = "decommissioned"
"""Empty. Losing the state must not put a host that has left back on offer."""
LOCK_SECONDS = 10.0

_CONSEQUENCE = "Earlier faults are forgotten, and earlier traits and reservations are not removed"


@dataclass(frozen=True, slots=True)
class Turn:
    """Work that only one may do at a time."""

    name: str
    seconds: float
    on_timeout: Callable[[], AgentError]


class Store(Protocol):
    def read(self) -> State: ...

    def update(self) -> AbstractContextManager[State]:
        """Saves the state if the block changed it. Call no server or libvirt inside it."""

    def warnings(self) -> tuple[str, ...]: ...

    def exclusively(self, turn: Turn) -> AbstractContextManager[object]:
        """Keeps other threads and processes from the same work. The state stays free."""


class DiskStore:
    def __init__(self, folder: str, sysroot: str, lock_seconds: float = LOCK_SECONDS) -> None:
        self._folder = Path(folder)
        self._file = StateFile(self._folder / STATE_FILE, record.FORMAT_VERSION, record.decode)
        self._sysroot = sysroot
        self._lock_seconds = lock_seconds
        self._threads = threading.Lock()

    def read(self) -> State:
        with reporting(self._folder), contextlib.suppress(CorruptError):
            if state := self._load():
                return state
        with self.update() as state:
            return state

    @contextlib.contextmanager
    def update(self) -> Iterator[State]:
        with reporting(self._folder), self._locked() as lock:
            stored = self._load_or_set_aside(lock)
            state = stored or State(self._sysroot)
            marker = self._folder / DECOMMISSIONED_FILE
            if stored is None and marker.exists():
                state.lifecycle.decommission = Decommission.DONE
            before = record.encode(state) if stored else None
            yield state
            if (after := record.encode(state)) != before:
                self._file.write(after)
                # A lock file that is not empty shows that there has been a state.
                os.ftruncate(lock, 1)
                if state.lifecycle.decommission is None:
                    marker.unlink(missing_ok=True)
                elif not marker.exists():
                    marker.touch()

    def warnings(self) -> tuple[str, ...]:
        return self._file.warnings(_CONSEQUENCE)

    @contextlib.contextmanager
    def exclusively(self, turn: Turn) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with reporting(self._folder):
                stack.enter_context(self._flocked(f"{turn.name}.lock", turn))
            yield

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

    def _load_or_set_aside(self, lock: int) -> State | None:
        try:
            state = self._load()
        except CorruptError:
            self._file.set_aside()
            os.ftruncate(lock, 0)
            return None
        if state is None and os.fstat(lock).st_size:
            LOG.warning("The state file %s is lost. %s.", self._file.path, _CONSEQUENCE)
        return state

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        if not self._threads.acquire(timeout=self._lock_seconds):
            raise self._lock_held()
        try:
            turn = Turn("state", self._lock_seconds, self._lock_held)
            with self._flocked(LOCK_FILE, turn) as lock:
                yield lock
        finally:
            self._threads.release()

    @contextlib.contextmanager
    def _flocked(self, name: str, turn: Turn) -> Iterator[int]:
        deadline = time.monotonic() + turn.seconds
        self._folder.mkdir(mode=0o750, parents=True, exist_ok=True)
        lock = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            give_to_owner_of_folder(self._folder / name)
            while not _try_lock(lock):
                if time.monotonic() > deadline:
                    raise turn.on_timeout()
                time.sleep(0.005)
            yield lock
        finally:
            os.close(lock)

    def _lock_held(self) -> AgentError:
        return Refused(
            "StateLocked",
            f"{self._folder / LOCK_FILE} has been held for {self._lock_seconds:g} s",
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

    def exclusively(self, turn: Turn) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
