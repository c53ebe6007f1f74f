"""Writes to the kernel's files, only inside the sysroot and always with a timeout."""

import contextlib
import errno
import os
import subprocess
import time
from collections.abc import Callable
from typing import TypeVar

from node_agent.model.errors import AgentError, Refused
from node_agent.model.reasons import Reason
from node_agent.model.text import one_line
from node_agent.threads import StillRunning, call_with_timeout

T = TypeVar("T")

PCI_DEVICES = "sys/bus/pci/devices"
NEEDS_ROOT = (
    "Run it as root. The service needs the drop-in lifecycle.conf, or in a pod the component "
    "privileged, which also mounts the host's /sys."
)

_SETTLING_SECONDS = 2.0


class Machine:
    """Write access to this machine, or to the sysroot that stands in for it."""

    def __init__(self, origin: str, timeout: float) -> None:
        self._origin = origin
        self.timeout = timeout
        self.is_live = origin == "/"
        self.is_writable = os.path.isdir(origin)

    def allowing(self, timeout: float) -> "Machine":
        """Return the same access with another timeout."""
        return Machine(self._origin, timeout)

    def path(self, relative: str) -> str:
        """Return the real path to write to. Refuse a capture, or a link out of the sysroot."""
        if not self.is_writable:
            cause = f"The sysroot {self._origin} is a capture, which cannot be changed"
            raise Refused("SysrootReadOnly", cause, "Use --dry-run, or run this on the host.")
        real = os.path.realpath(os.path.join(self._origin, relative))
        if not real.startswith(self._origin.rstrip("/") + "/"):
            cause = f"{relative} in the sysroot {self._origin} points outside it"
            raise Refused("SysrootEscapes", cause, "Keep links relative when you copy a tree.")
        return real

    def exists(self, relative: str) -> bool:
        return os.path.exists(os.path.join(self._origin, relative))

    def check_writable(self, relative: str, drop_in: str = "lifecycle.conf") -> None:
        path = self.path(relative)
        if os.path.exists(path) and not os.access(path, os.W_OK):
            remedy = NEEDS_ROOT.replace("lifecycle.conf", drop_in)
            raise Refused(Reason.NOT_PERMITTED, f"No permission to write /{relative}", remedy)

    def write(self, relative: str, text: str) -> None:
        path = self.path(relative)

        def write() -> None:
            descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW)
            try:
                os.write(descriptor, text.encode())
            finally:
                os.close(descriptor)

        self.with_timeout(f"write {text} to /{relative}", write)

    def write_at(self, relative: str, offset: int, data: bytes) -> None:
        """Change some bytes of a binary file, such as config space."""
        path = self.path(relative)

        def write() -> None:
            with open(path, "r+b", buffering=0) as file:
                os.pwrite(file.fileno(), data, offset)

        self.with_timeout(f"write to /{relative}", write)

    def write_in_subprocess(self, relative: str, text: str) -> None:
        """Write from a child process, since a process with a thread stuck in sysfs cannot exit."""
        path, what = self.path(relative), f"write {text} to /{relative}"
        if not os.path.exists(path):
            raise _failure(what, FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)))
        writer = subprocess.Popen(
            ["tee", "--", path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            env={**os.environ, "LC_ALL": "C"},
        )
        try:
            _, errors = self.with_timeout(what, lambda: writer.communicate(text.encode()))
        finally:
            writer.kill()
        if writer.returncode:
            cause = one_line(errors.decode(errors="replace").rpartition(": ")[2])
            # tee gives the error only in words.
            number = next((each for each in errno.errorcode if os.strerror(each) == cause), 0)
            raise _failure(what, OSError(number, cause))

    def run(self, *command: str) -> subprocess.CompletedProcess[bytes]:
        what = f"run {os.path.basename(command[0])}"
        return self.with_timeout(what, lambda: subprocess.run(command, capture_output=True))

    def wait_until(self, condition: Callable[[], bool], seconds: float = _SETTLING_SECONDS) -> bool:
        """Poll briefly, and return the condition. It mostly holds as soon as a write returns."""
        deadline, pause = time.monotonic() + seconds, 0.002
        while not (holds := condition()) and time.monotonic() < deadline:
            time.sleep(pause := min(1.5 * pause, 0.1))
        return holds

    def unlink(self, relative: str) -> None:
        folder, name = os.path.split(relative)
        path = os.path.join(self.path(folder), name)
        if os.path.lexists(path):
            self.with_timeout(f"delete /{relative}", lambda: os.unlink(path))
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))

    def with_timeout(self, what: str, step: Callable[[], T]) -> T:
        """Run `step` with the timeout. The kernel blocks a write while a guest has the device."""
        try:
            return call_with_timeout(step, self.timeout, "control")
        except StillRunning:
            cause = f"The attempt to {what} timed out after {self.timeout:g} s"
            remedy = "Find what holds the device, and try again."
            raise Refused(Reason.DEVICE_BUSY, cause, remedy) from None
        except OSError as error:
            raise _failure(what, error) from None


def _failure(what: str, error: OSError) -> AgentError:
    cause = f"Cannot {what}: {error.strerror}"
    if isinstance(error, PermissionError) or error.errno == errno.EROFS:
        return Refused(Reason.NOT_PERMITTED, cause, NEEDS_ROOT)
    return Refused(Reason.DEVICE_REFUSED, cause, "See the kernel log.")
