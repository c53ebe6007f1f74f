"""Keeps the state on disk: atomic writes, under one lock for the service and the commands."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from node_agent.model.errors import AgentError, Refused
from node_agent.model.lifecycle import Decommission
from node_agent.model.text import listed
from node_agent.state import locks
from node_agent.state.copies import STATE_FILE, Copies, Found
from node_agent.state.files import DISK_TROUBLE, reporting
from node_agent.state.locks import Lock
from node_agent.state.record import State

LOG = logging.getLogger(__name__)

DECOMMISSIONED_FILE = "decommissioned"
"""An empty marker file, so that losing the state does not offer a decommissioned host again."""
LOCK_SECONDS = 10.0

_CONSEQUENCE = "Earlier faults are forgotten, and earlier traits and reservations are not removed"
_RESTART = "Run `node-agent sync` to create a new one."
_UNKNOWN = "The fences are unknown, so no GPU is picked or given to a pod."


class Store(Protocol):
    """Access to the agent's State."""

    def read(self) -> State: ...

    def update(self, urgent: bool = False) -> AbstractContextManager[State]:
        """Yield the state, and save it if it changed. Call no server or libvirt in the block.

        If the disk refuses it, an `urgent` change is kept in memory, and any other raises.
        """

    def stage(self, expected: State, state: State) -> bool:
        """Hold `state` in memory until the next update saves it. Return whether that was possible.

        It is not if the saved state is other than `expected`. A crash loses what is staged, and
        so does another process's save.
        """

    def has_unsaved(self) -> bool:
        """Return whether a change is only in memory, since it is staged or the disk has failed."""

    def problem(self) -> str | None:
        """Return why fences may be missing from the state, or None if it is intact."""

    def not_saved(self) -> str | None:
        """Return why an urgent change is only in memory, or None if all is saved."""

    def warnings(self) -> list[str]:
        """Return warnings about damage from which the state has recovered whole."""

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        """Hold `lock` against other threads and processes, without locking the state itself."""


class _Unsaved(NamedTuple):
    on_disk: State | None
    state: State
    cause: str | None
    """Why the disk has refused it. It is None for a change that is only staged."""


class DiskStore:
    """The Store in the state directory, shared by the service and the commands."""

    def __init__(self, folder: str, sysroot: str, lock_seconds: float = LOCK_SECONDS) -> None:
        self._folder = Path(folder)
        self._copies = Copies(self._folder)
        self._sysroot = sysroot
        self._lock = locks.state_lock(self._folder, lock_seconds)
        self._lock_path = self._folder / self._lock.file
        self._updating = threading.Lock()  # A failing disk gives no file lock.
        self._unsaved: _Unsaved | None = None

    def read(self) -> State:
        with reporting(self._folder):
            if state := self._load().first:
                return self._latest(state)
        with self.update(urgent=True) as state:
            return state

    @contextlib.contextmanager
    def update(self, urgent: bool = False) -> Iterator[State]:
        with self.exclusively(self._lock), self._updating, reporting(self._folder):
            found = self._load_or_set_aside()
            state = self._latest(self._load().state)  # Another object, for the block to change.
            yield state
            state.drop_empty_entries()
            try:
                if not state == found.first == found.second:
                    self._save(state, found)
                self._unsaved = None
            except OSError as error:
                has_changed = state != self._latest(found.state)
                if error.errno not in DISK_TROUBLE or (has_changed and not urgent):
                    raise
                on_disk = self._load().state
                unsaved = _Unsaved(on_disk, state.duplicate(), str(error.strerror))
                self._unsaved = unsaved if state != on_disk else None

    def stage(self, expected: State, state: State) -> bool:
        with self._updating, reporting(self._folder):
            on_disk = self._load().first
            if self._unsaved or on_disk != expected:
                return False
            self._unsaved = _Unsaved(on_disk, state.duplicate(), None)
            return True

    def has_unsaved(self) -> bool:
        return self._unsaved is not None

    def problem(self) -> str | None:
        if not (aside := self._copies.corrupt_files(recovered=False)):
            return None
        return (
            f"{_UNKNOWN} A corrupt state file was set aside as {listed(aside)}. {_CONSEQUENCE}. "
            "Fence again what should be fenced, and then delete it."
        )

    def not_saved(self) -> str | None:
        unsaved = self._unsaved
        if unsaved is None or unsaved.cause is None:
            return None
        return (
            f"The state cannot be saved in {self._folder}: {unsaved.cause}. Fences are still made. "
            "One that is not saved when this process ends stays until `node-agent unfence --force`."
        )

    def warnings(self) -> list[str]:
        return [
            f"A corrupt state file was set aside as {path}, and its second copy is used, so "
            "nothing is lost. Delete it to clear this warning."
            for path in self._copies.corrupt_files(recovered=True)
        ]

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        return locks.holding(self._folder, lock)

    def copy_for_dry_run(self) -> "MemoryStore":
        """Return a copy in memory, without changing anything on disk."""
        with reporting(self._folder):
            try:
                found, problem = self._load(), self.problem()
            except Refused:  # Another sysroot's state says nothing about this one.
                return MemoryStore(State(self._sysroot))
            if found.state is None and (found.first_is_corrupt or self._has_had_a_state()):
                fate = "corrupt" if found.first_is_corrupt else "lost"
                problem = f"{_UNKNOWN} {self._copies.first.path} is {fate}. {_RESTART}"
            return MemoryStore(self._latest(found.state), problem)

    def is_of_another_sysroot(self) -> bool:
        with contextlib.suppress(AgentError), reporting(self._folder):
            state = self._copies.load(False).state
            return state is not None and state.sysroot != self._sysroot
        return False

    def peek(self) -> "MemoryStore":
        """Return a copy for a read-only command. An unreadable state becomes its `problem`."""
        try:
            return self.copy_for_dry_run()
        except AgentError as error:
            return MemoryStore(State(self._sysroot), unreadable(error))

    def _latest(self, on_disk: State | None) -> State:
        """Return the state with what could not be saved, unless another process has saved since."""
        if (unsaved := self._unsaved) and unsaved.on_disk == on_disk:
            return unsaved.state.duplicate()
        return on_disk or self._new_state()

    def _new_state(self) -> State:
        state = State(self._sysroot)
        if (self._folder / DECOMMISSIONED_FILE).exists():
            state.lifecycle.decommission = Decommission.DONE
        return state

    def _has_had_a_state(self) -> bool:
        return self._lock_path.exists() and self._lock_path.stat().st_size > 0

    def _load(self, both: bool = False) -> Found:
        found = self._copies.load(both)
        if found.state and found.state.sysroot != self._sysroot:
            raise Refused(
                "StateOfAnotherSysroot",
                f"The state in {self._folder} belongs to the sysroot {found.state.sysroot}, not "
                f"to {self._sysroot}",
                "Give this sysroot its own [DEFAULT] state_path, or use --dry-run.",
            )
        return found

    def _load_or_set_aside(self) -> Found:
        found = self._load(both=True)
        if found.first_is_corrupt:
            self._copies.set_aside(found)
            os.truncate(self._lock_path, 0)
        elif found.state is None and self._has_had_a_state() and not self._unsaved:
            LOG.warning("The state file %s is lost. %s.", self._copies.first.path, _CONSEQUENCE)
        return found

    def _save(self, state: State, found: Found) -> None:
        self._copies.save(state, found)
        # A non-empty lock file records that a state has existed, so its loss is noticed.
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self._lock_path, 1)
        marker = self._folder / DECOMMISSIONED_FILE
        if state.lifecycle.decommission is None:
            marker.unlink(missing_ok=True)
        elif not marker.exists():
            marker.touch()


class MemoryStore:
    """A Store that is never saved, for dry runs and read-only commands."""

    def __init__(self, state: State, problem: str | None = None) -> None:
        self._state = state
        self._problem = problem
        self._lock = threading.Lock()

    def read(self) -> State:
        return self._state.duplicate()

    @contextlib.contextmanager
    def update(self, urgent: bool = False) -> Iterator[State]:
        with self._lock:
            state = self.read()
            yield state
            self._state = state

    def stage(self, expected: State, state: State) -> bool:
        return False  # An update is as quick.

    def has_unsaved(self) -> bool:
        return False

    def problem(self) -> str | None:
        return self._problem

    def not_saved(self) -> str | None:
        return None

    def warnings(self) -> list[str]:
        return []

    def exclusively(self, lock: Lock) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


def unreadable(error: AgentError) -> str:
    """Return a message that says what an unreadable state means for the GPUs."""
    return f"{_UNKNOWN} {error}"


def is_state_file(name: str) -> bool:
    """Whether a file of this name is the state, or a corrupt one that was set aside."""
    return name.startswith(STATE_FILE)
