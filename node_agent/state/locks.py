"""File locks in the state directory, which exclude both threads and processes.

They are taken in this order: instance, operation or restart, the cards' by address, the
driver's, then placement or fabric, and the state's last.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from node_agent.model.errors import AgentError, Refused, Unreachable
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.state.files import DISK_TROUBLE, give_to_owner_of_folder, reporting
from node_agent.threads import StillRunning, call_with_timeout

_POLL_SECONDS = 0.002
_DRIVER_SECONDS = 240.0


@dataclass(frozen=True, slots=True)
class Lock:
    """A lock file, how long to wait for it, and the error to raise after that."""

    file: str
    seconds: float
    on_timeout: Callable[[], AgentError]


def state_lock(folder: Path, seconds: float = 10.0) -> Lock:
    """Return the lock under which the state, and every feature's record, is changed."""
    cause = f"{folder / 'lock'} has been held for {seconds:g} s"
    remedy = "Find the holder with `lslocks`, and try again when it has ended."
    return Lock("lock", seconds, lambda: Refused("StateLocked", cause, remedy))


def operation_in_progress() -> AgentError:
    cause = "Another lifecycle operation is running on this host"
    return Refused(Reason.OPERATION_IN_PROGRESS, cause, "Try again when it has ended.")


OPERATION = Lock("operation.lock", 15.0, operation_in_progress)
"""Keeps operations on the host as a whole from interleaving."""


def _placement_is_busy() -> AgentError:
    cause = "Another node-agent process on this host is still waiting for Placement's answer"
    return Unreachable("PlacementUnreachable", cause, "Check Placement, and try again.")


PLACEMENT = Lock("placement.lock", 12.0, _placement_is_busy)
"""Without it, a command and the service could each mistake who owns a reservation."""


@contextlib.contextmanager
def holding(folder: Path, lock: Lock) -> Iterator[None]:
    import filelock  # A command that only reads takes no lock, and need not import this.

    path = folder / lock.file
    held = filelock.FileLock(path, lock.seconds, 0o600, poll_interval=_POLL_SECONDS)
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


def card(
    folder: str, address: PciAddress, seconds: float
) -> contextlib.AbstractContextManager[int | None]:
    return _inheritable(_card_path(folder, address), seconds)


def nova_restart(folder: str) -> contextlib.AbstractContextManager[int | None]:
    """Return the lock that is held through each step of a restart of nova-compute."""
    return _inheritable(Path(folder, "restart.lock"), 0)


@contextlib.contextmanager
def _inheritable(path: Path, seconds: float) -> Iterator[int | None]:
    """Yield the descriptor of the lock, or None if someone else keeps the lock.

    A program can inherit the descriptor, which filelock does not give out. If the agent is
    killed, the lock then stays held until that program has ended.
    """
    with reporting(path.parent):
        path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        give_to_owner_of_folder(path)
    try:
        deadline = time.monotonic() + seconds
        while not (is_held := _try_lock(descriptor, fcntl.LOCK_EX)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        yield descriptor if is_held else None
    finally:
        _unlock_and_close(descriptor)


def is_card_locked(folder: str, address: PciAddress) -> bool:
    """Whether someone holds the card's lock. This creates nothing, so any reader may ask."""
    with contextlib.suppress(OSError), _card_path(folder, address).open("rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    return False


@contextlib.contextmanager
def using_driver(
    folder: str, alone: bool, seconds: float = _DRIVER_SECONDS
) -> Iterator[tuple[int, ...]]:
    """Lock the GPUs' driver. nvidia-smi opens every card, so an unbind must run `alone`.

    Yield the descriptors for a program to inherit. If the agent is killed, the next run then
    waits for what it has left running. The lock is on the directory, which a reader can open too.
    """
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:  # Only a command that reads can lack the state directory.
        yield ()
        return
    mode = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    try:
        call_with_timeout(lambda: fcntl.flock(descriptor, mode), seconds, "driver-lock")
    except StillRunning:
        os.close(descriptor)
        cause = "An earlier run of sriov-manage or nvidia-smi has not ended"
        raise Refused("ProgramTimeout", cause, "Find it with ps, and see the kernel log.") from None
    try:
        yield (descriptor,)
    finally:
        _unlock_and_close(descriptor)


def _card_path(folder: str, address: PciAddress) -> Path:
    return Path(folder, f"{address.node_device}.lock")


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlock_and_close(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # A daemon that a program has started must not keep it.
    os.close(descriptor)
