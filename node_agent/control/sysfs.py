"""Writes to the kernel's files, inside the sysroot alone and never for longer than a timeout."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from node_agent.model.errors import AgentError, Refused

T = TypeVar("T")

PCI_DEVICES = "sys/bus/pci/devices"


class Machine:
    def __init__(self, origin: str, timeout: float) -> None:
        self._origin = origin
        self.timeout = timeout
        self.is_live = origin == "/"
        self.is_writable = os.path.isdir(origin)

    def path(self, relative: str) -> str:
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

    def write(self, relative: str, text: str) -> None:
        path = self.path(relative)

        def write() -> None:
            descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW)
            try:
                os.write(descriptor, text.encode())
            finally:
                os.close(descriptor)

        self.bounded(f"write {text} to /{relative}", write)

    def unlink(self, relative: str) -> None:
        folder, name = os.path.split(relative)
        path = os.path.join(self.path(folder), name)
        if os.path.lexists(path):
            self.bounded(f"delete /{relative}", lambda: os.unlink(path))
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))

    def bounded(self, what: str, step: Callable[[], T]) -> T:
        """The kernel holds a write for as long as a guest has the device."""
        results: list[T] = []
        failures: list[Exception] = []

        def run() -> None:
            try:
                results.append(step())
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=run, name="control", daemon=True)
        thread.start()
        thread.join(self.timeout)
        if results:
            return results[0]
        if not failures:
            cause = f"Trying to {what} has had no answer for {self.timeout:g} s"
            raise Refused("DeviceBusy", cause, "Find what holds the device, and try again.")
        raise _failure(what, failures[0]) if isinstance(failures[0], OSError) else failures[0]


def _failure(what: str, error: OSError) -> AgentError:
    cause = f"Cannot {what}: {error.strerror}"
    if isinstance(error, PermissionError) or error.strerror == "Read-only file system":
        return Refused("NotPermitted", cause, "Run this as root, with /sys and /etc writable.")
    return Refused("DeviceRefused", cause, "See the kernel log.")
