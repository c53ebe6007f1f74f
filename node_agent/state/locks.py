"""File locks in the state directory, which exclude both threads and processes.

They are taken in this order: instance, operation, then placement or fabric, and state last.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from node_agent.model.errors import AgentError, Refused
from node_agent.model.reasons import Reason
from node_agent.state.files import DISK_TROUBLE, give_to_owner_of_folder, reporting


@dataclass(frozen=True, slots=True)
class Lock:
    """A lock file, how long to wait for it, and the error to raise after that."""

    file: str
    seconds: float
    on_timeout: Callable[[], AgentError]


OPERATION = Lock(
    "operation.lock",
    15.0,
    lambda: Refused(
        Reason.OPERATION_IN_PROGRESS,
        "Another lifecycle operation is running on this host",
        "Try again when it has ended.",
    ),
)
"""Keeps operations that change the host's devices from interleaving."""


@contextlib.contextmanager
def holding(folder: Path, lock: Lock) -> Iterator[None]:
    import filelock  # A command that only reads takes no lock, and need not import this.

    path = folder / lock.file
    held = filelock.FileLock(path, lock.seconds, 0o600, poll_interval=0.005)
    with contextlib.ExitStack() as stack:
        with reporting(folder):
            try:
                folder.mkdir(mode=0o750, parents=True, exist_ok=True)
                stack.enter_context(held)
                give_to_owner_of_folder(path)
            except filelock.Timeout:
                raise lock.on_timeout() from None
            except OSError as error:
                # No process can write to such a disk, and a fence must be made all the same.
                if error.errno not in DISK_TROUBLE:
                    raise
        yield
