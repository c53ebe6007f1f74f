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
from node_agent.model.text import listed
from node_agent.state import locks, record
from node_agent.state.files import CorruptError, reporting
from node_agent.state.locks import Lock
from node_agent.state.record import State

LOG = logging.getLogger(__name__)

STATE_FILE = "state.json"
DECOMMISSIONED_FILE = "decommissioned"
"""An empty marker file, so that losing the state does not offer a decommissioned host again."""
LOCK_SECONDS = 10.0

_CONSEQUENCE = "Earlier faults are forgotten, and earlier traits and reservations are not removed"
_RESTART = "Run `node-agent sync` to create a new one."
_UNKNOWN = "The fences are unknown, so no GPU is picked or given to a pod."


class Store(Protocol):
    """Access to the agent's State."""

    def read(self) -> State: ...

    def update(self) -> AbstractContextManager[State]:
        """Yield the state, and save it if it changed. Call no server or libvirt in the block."""

    def problem(self) -> str | None:
        """Return why fences may be missing from the state, or None if it is intact."""

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        """Hold `lock` against other threads and processes, without locking the state itself."""


class DiskStore:
    """The Store in the state directory, shared by the service and the commands."""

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
            state = self._load() or self._new_state()  # A second copy, for the block to change.
            yield state
            state.drop_empty_entries()
            if state != stored:
                self._file.write(state)
                # A non-empty lock file records that a state has existed, so its loss is noticed.
                os.truncate(self._lock_path, 1)
                marker = self._folder / DECOMMISSIONED_FILE
                if state.lifecycle.decommission is None:
                    marker.unlink(missing_ok=True)
                elif not marker.exists():
                    marker.touch()

    def problem(self) -> str | None:
        if not (aside := self._file.corrupt_copies()):
            return None
        return (
            f"{_UNKNOWN} A corrupt state file was set aside as {listed(aside)}. {_CONSEQUENCE}. "
            "Fence again what should be fenced, and then delete it."
        )

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        return locks.holding(self._folder, lock)

    def copy_for_dry_run(self) -> "MemoryStore":
        """Return a copy in memory, without changing anything on disk."""
        with reporting(self._folder):
            try:
                state, problem = self._load(), self.problem()
            except Refused:  # Another sysroot's state says nothing about this one.
                return MemoryStore(State(self._sysroot))
            except CorruptError:
                state, problem = None, f"{_UNKNOWN} {self._file.path} is corrupt. {_RESTART}"
            else:
                if state is None and self._has_had_a_state():
                    problem = f"{_UNKNOWN} {self._file.path} is lost. {_RESTART}"
            return MemoryStore(state or self._new_state(), problem)

    def peek(self) -> "MemoryStore":
        """Return a copy for a read-only command. An unreadable state becomes its `problem`."""
        try:
            return self.copy_for_dry_run()
        except AgentError as error:
            return MemoryStore(State(self._sysroot), unreadable(error))

    def _new_state(self) -> State:
        state = State(self._sysroot)
        if (self._folder / DECOMMISSIONED_FILE).exists():
            state.lifecycle.decommission = Decommission.DONE
        return state

    def _has_had_a_state(self) -> bool:
        return self._lock_path.exists() and self._lock_path.stat().st_size > 0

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
        if state is None and self._has_had_a_state():
            LOG.warning("The state file %s is lost. %s.", self._file.path, _CONSEQUENCE)
        return state

    def _lock_held(self) -> AgentError:
        return Refused(
            "StateLocked",
            f"{self._lock_path} has been held for {self._lock.seconds:g} s",
            "Find the holder with `lslocks`, and try again when it has ended.",
        )


class MemoryStore:
    """A Store that is never saved, for dry runs and read-only commands."""

    def __init__(self, state: State, problem: str | None = None) -> None:
        self._state = state
        self._problem = problem
        self._lock = threading.Lock()

    def read(self) -> State:
        return copy.deepcopy(self._state)

    @contextlib.contextmanager
    def update(self) -> Iterator[State]:
        with self._lock:
            state = self.read()
            yield state
            self._state = state

    def problem(self) -> str | None:
        return self._problem

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


def unreadable(error: AgentError) -> str:
    """Return a message that says what an unreadable state means for the GPUs."""
    return f"{_UNKNOWN} {error}"


def is_state_file(name: str) -> bool:
    """Whether a file of this name is the state, or a corrupt one that was set aside."""
    return name.startswith(STATE_FILE)
