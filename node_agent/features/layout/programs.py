"""Runs NVIDIA's programs, with a timeout, and never one that unbinds beside another."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from node_agent.conf.settings import Settings
from node_agent.features.layout.settings import LayoutOptions
from node_agent.model.errors import Refused
from node_agent.model.text import one_line
from node_agent.threads import StillRunning, call_with_timeout

SRIOV_MANAGE, NVIDIA_SMI = "sriov_manage", "nvidia_smi"

_USUAL = {SRIOV_MANAGE: "/usr/lib/nvidia/sriov-manage", NVIDIA_SMI: "nvidia-smi"}
_AT_ONCE = threading.BoundedSemaphore(4)
"""The programs share the agent's memory limit."""
_TURNS = 8


@dataclass(frozen=True, slots=True)
class Output:
    """What a program printed on both its streams, and its status, which proves nothing."""

    command: str
    status: int
    text: str

    def __str__(self) -> str:
        said = one_line(self.text[-300:])
        return f"`{self.command}` ended with status {self.status}" + (f": {said}" if said else "")


class Programs:
    """The vendor's programs of one host."""

    def __init__(self, settings: Settings) -> None:
        self._options = settings.of(LayoutOptions)
        self._is_replay = bool(settings.discovery.sysroot)
        self._folder = settings.state_path

    def find(self, option: str) -> str | None:
        """Return the program's path. Under a sysroot, only one that is named may run."""
        named = getattr(self._options, option)
        return None if self._is_replay and not named else shutil.which(named or _USUAL[option])

    def require(self, option: str) -> str:
        if path := self.find(option):
            return path
        cause = f"{getattr(self._options, option) or _USUAL[option]} cannot be run here"
        raise Refused("ProgramMissing", cause, f"Install it, or name it in [layout] {option}.")

    def run(self, option: str, *arguments: object, alone: bool = False) -> Output:
        command = [self.require(option), *map(str, arguments)]
        name = " ".join((os.path.basename(command[0]), *command[1:]))
        # systemd takes any message on its socket for the service's own, and credentials stay here.
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("OS_", "NOTIFY_SOCKET"))}
        with self.turn(alone) as lock, _AT_ONCE:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=kept | {"LC_ALL": "C"},
                    pass_fds=lock,
                    start_new_session=True,
                )
            except OSError as error:
                cause = f"`{name}` cannot be run: {error.strerror}"
                raise Refused("ProgramMissing", cause, f"Check [layout] {option}.") from None
            try:
                printed, _ = process.communicate(timeout=self._options.timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                cause = f"`{name}` did not end within {self._options.timeout:g} s"
                raise Refused("ProgramTimeout", cause, "See the kernel log.") from None
        return Output(name, process.returncode, printed.decode(errors="replace"))

    @contextlib.contextmanager
    def turn(self, alone: bool) -> Iterator[tuple[int, ...]]:
        """Take a turn at the driver. nvidia-smi opens every GPU, and then none can be unbound.

        Yield the lock's descriptor, which a program inherits. If the agent is killed, the next
        run then waits for what it has left running.
        """
        try:
            lock = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:  # Only a command that reads can lack the state directory.
            yield ()
            return
        try:
            mode, seconds = (
                fcntl.LOCK_EX if alone else fcntl.LOCK_SH,
                _TURNS * self._options.timeout,
            )
            call_with_timeout(lambda: fcntl.flock(lock, mode), seconds, "program-lock")
            try:
                yield (lock,)
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # A daemon that it has started must not keep it.
        except StillRunning:
            cause = "An earlier run of sriov-manage or nvidia-smi has not ended"
            raise Refused(
                "ProgramTimeout", cause, "Find it with ps, and see the kernel log."
            ) from None
        finally:
            os.close(lock)
