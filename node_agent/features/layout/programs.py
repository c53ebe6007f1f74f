"""Runs NVIDIA's programs, with a timeout, and never one that unbinds beside another."""

import shutil
import threading
from contextlib import AbstractContextManager

from node_agent.conf.settings import Settings
from node_agent.control import programs
from node_agent.control.programs import Output
from node_agent.features.layout.settings import LayoutOptions
from node_agent.model.errors import Refused
from node_agent.state import locks

SRIOV_MANAGE = "sriov_manage"
NVIDIA_SMI = "nvidia_smi"

_USUAL = {SRIOV_MANAGE: "/usr/lib/nvidia/sriov-manage", NVIDIA_SMI: "nvidia-smi"}
_AT_ONCE = threading.BoundedSemaphore(4)
"""The programs share the agent's memory limit."""
_QUEUED_RUNS = 8
_OUTPUT_BYTES = 4 << 20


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
        timeout = self._options.timeout
        with self.using_driver(alone) as lock, _AT_ONCE:
            try:
                output = programs.run(command, timeout, _OUTPUT_BYTES, lock)
            except OSError as error:
                cause = f"{command[0]} cannot be run: {error.strerror}"
                raise Refused("ProgramMissing", cause, f"Check [layout] {option}.") from None
        if output.status is None:
            cause = f"`{output.command}` did not end within {timeout:g} s"
            raise Refused("ProgramTimeout", cause, "See the kernel log.")
        return output

    def using_driver(self, alone: bool) -> AbstractContextManager[tuple[int, ...]]:
        """Take the driver's lock, for which several cards' programs may be queueing."""
        return locks.using_driver(self._folder, alone, _QUEUED_RUNS * self._options.timeout)
