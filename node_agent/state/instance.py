"""The instance lock. The service holds it while it runs, as does a command that writes directly."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from node_agent.documents import Document
from node_agent.model.errors import AgentError, Refused
from node_agent.state import locks
from node_agent.state.files import CorruptError, StateFile
from node_agent.state.locks import Lock

_FILE = "instance.lock"
_RECORD = "service.json"
_ATTEMPT_SECONDS = 0.2
_WAIT_SECONDS = 10.0


class RunningService(Document):
    """The record of the service that holds the lock. A killed service leaves a stale one."""

    pid: int
    sysroot: str
    lacks: tuple[str, ...] = ()
    """The rights that its confinement has taken away, for a `doctor` that runs beside it."""


class Instance:
    """The lock that makes a process the writer of one state directory."""

    def __init__(self, state_path: str) -> None:
        self._folder = Path(state_path)
        self._record = StateFile(self._folder / _RECORD, RunningService, {1: RunningService})
        self._held = contextlib.ExitStack()

    def service(self) -> RunningService | None:
        with contextlib.suppress(OSError, AgentError, CorruptError):
            return self._record.load()
        return None

    def has_live_service(self) -> bool:
        """Whether a service holds the lock. This creates nothing, so any reader may ask."""
        with contextlib.suppress(FileNotFoundError):
            try:
                with open(self._folder / _FILE, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return self.service() is not None
        return False

    def take_for_service(self, sysroot: str, lacks: tuple[str, ...] = ()) -> None:
        """Take the lock, waiting for a command to end. Refuse to run beside another service."""
        if not self.take():
            other = self.service()
            who = f"A service with pid {other.pid}" if other else "Another node-agent process"
            cause = f"{who} is already using the state in {self._folder}"
            remedy = "Stop it first, or give this one its own [DEFAULT] state_path."
            raise Refused("AlreadyRunning", cause, remedy)
        self._held.callback(self._drop_record)
        with contextlib.suppress(OSError):  # A full disk must not keep the service from starting.
            self._record.write(RunningService(os.getpid(), sysroot, lacks))

    def take(self) -> bool:
        """Take the lock. Return False if a service holds it, or a command keeps it too long."""
        deadline = time.monotonic() + _WAIT_SECONDS
        lock = Lock(_FILE, _ATTEMPT_SECONDS, lambda: Refused("InstanceLocked", "", ""))
        while True:
            with contextlib.suppress(Refused):
                self._held.enter_context(locks.holding(self._folder, lock))
                self._drop_record()
                return True
            if self.service() or time.monotonic() > deadline:
                return False

    def release(self) -> None:
        self._held.close()

    def _drop_record(self) -> None:
        with contextlib.suppress(OSError):
            self._record.path.unlink()
