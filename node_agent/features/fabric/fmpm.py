"""A client of Fabric Manager that runs NVIDIA's program fmpm."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Protocol

import tenacity

from node_agent.features.fabric import fmpm_documents
from node_agent.features.fabric.model import FabricReason, Listing
from node_agent.model.errors import AgentError, BadInput, Refused, Unreachable
from node_agent.model.text import one_line

# fmpm exits with 256 plus the library's negative code.
_MEANINGS = {
    255: "a bad parameter",
    254: "a generic error",
    253: "not supported: it is not in shared NVSwitch mode",
    252: "not active, or not initialised",
    251: "it timed out",
    250: "fmpm was built for another version of it",
    249: "in use",
    248: "not configured yet",
    247: "no connection",
    246: "an NVLink error",
    239: "the partition is active already",
    238: "the partition is not active",
    234: "not ready",
}
_NO_CONNECTION, _TIMED_OUT = 247, 251
_STARTING = (248, 234)
_MISCONFIGURED = (253, 250)
_NOT_STARTED = 127
"""The status of the dynamic loader, and of a wrapper's shell, when fmpm itself never ran."""
_LIBRARY = re.compile(r"shared libraries: (\S+): cannot open")
_BUILD_IT = "Build NVIDIA's Fabric-Manager-Client, and name it in [fabric] fmpm."
_ATTEMPTS = 3
_SEE_LOG = "See /var/log/fabricmanager.log."


class FabricManager(Protocol):
    """The operations that the agent needs from Fabric Manager."""

    def listing(self) -> Listing: ...

    def activate(self, partition: int) -> None:
        """Activate a partition. It is not an error if it is active already."""

    def deactivate(self, partition: int) -> None:
        """Deactivate a partition. It is not an error if it is inactive already."""

    def set_active(self, partitions: Collection[int]) -> None:
        """Send the active list. Fabric Manager accepts it only right after a restart."""


class _ExitStatusError(Exception):
    def __init__(self, status: int, output: str) -> None:
        self.status = status
        self.output = output


class Fmpm:
    """A FabricManager that runs fmpm, and retries transient failures until a timeout."""

    def __init__(
        self,
        program: str,
        address: str | None,
        timeout: float,
        observe: Callable[[str, bool, float], None] = lambda *_: None,
    ) -> None:
        """`observe` is called after each run with its flag, its success and its duration."""
        # Some versions take --unix-domain-socket, and then use TCP all the same.
        self._command = [program, *(("--hostname", address) if address else ())]
        self._timeout = timeout
        self._observe = observe

    def listing(self) -> Listing:
        listing = self._partitions()
        try:
            with self._parsing():
                gpus, switches = fmpm_documents.parse_failed(
                    self._run("--get-nvlink-failed-devices")
                )
        except AgentError as error:
            if error.reason == FabricReason.MISCONFIGURED:  # Not every board supports this query.
                return listing
            return replace(listing, note=f"Failed links may go unseen. {error}")
        return replace(listing, failed_gpus=gpus, failed_switches=switches)

    def activate(self, partition: int) -> None:
        self._switch("-a", partition, wanted=True)

    def deactivate(self, partition: int) -> None:
        self._switch("-d", partition, wanted=False)

    def set_active(self, partitions: Collection[int]) -> None:
        # A repeated id would make fmpm loop for ever.
        self._run("--set-activated-list", ",".join(map(str, sorted(set(partitions)))))

    def _partitions(self) -> Listing:
        text = self._run("-l")
        with self._parsing():
            return fmpm_documents.parse_listing(text)

    def _switch(self, flag: str, partition: int, wanted: bool) -> None:
        """Activate or deactivate a partition.

        fmpm has one exit status for "already done" and for a refusal, so a listing decides.
        """
        try:
            self._run(flag, str(partition))
        except Refused:
            with contextlib.suppress(AgentError):
                if (partition in self._partitions().active) == wanted:
                    return
            raise

    def _run(self, *arguments: str) -> str:
        deadline, reached = time.monotonic() + self._timeout, False
        transient = (_NO_CONNECTION, _TIMED_OUT, *_STARTING)
        try:
            for attempt in tenacity.Retrying(
                retry=tenacity.retry_if_exception(lambda e: getattr(e, "status", 0) in transient),
                stop=tenacity.stop_after_attempt(_ATTEMPTS)
                | tenacity.stop_before_delay(self._timeout),
                wait=tenacity.wait_exponential(0.1),
                reraise=True,
            ):
                with attempt:
                    status, output = self._once(arguments, deadline - time.monotonic())
                    reached |= status != _NO_CONNECTION
                    if status:
                        raise _ExitStatusError(status, output)
        except _ExitStatusError as failure:
            raise self._error(arguments, failure, reached) from None
        return output

    def _once(self, arguments: tuple[str, ...], seconds: float) -> tuple[int, str]:
        began = time.monotonic()
        try:
            process = subprocess.Popen(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,  # It may be a wrapper, whose children must end with it.
            )
        except OSError as error:
            cause = f"Cannot run {self._command[0]}: {error.strerror}"
            raise BadInput(FabricReason.FMPM_MISSING, cause, _BUILD_IT) from None
        with process:
            try:
                output, errors = process.communicate(timeout=max(seconds, 0.01))
                status = process.returncode
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output, errors, status = b"", b"", _TIMED_OUT
        self._observe(arguments[0], status == 0, time.monotonic() - began)
        # It prints Fabric Manager's failures on standard output.
        return status, (output + errors if status else output).decode(errors="replace")

    def _error(
        self, arguments: tuple[str, ...], failure: _ExitStatusError, reached: bool
    ) -> AgentError:
        call, status = " ".join(("fmpm", *arguments)).rstrip(), failure.status
        if status == _NOT_STARTED:
            return self._not_started(failure.output)
        if not reached:
            remedy = (
                "Start nvidia-fabricmanager, or correct [fabric] address. "
                "Its first start after a boot needs FABRIC_MODE_RESTART=0."
            )
            return Unreachable(FabricReason.UNREACHABLE, "Fabric Manager cannot be reached", remedy)
        if status in (_TIMED_OUT, _NO_CONNECTION):
            cause = f"Fabric Manager gave no answer to `{call}` within {self._timeout:g} s"
            return Unreachable(FabricReason.TIMEOUT, cause, _SEE_LOG)
        meaning = _MEANINGS.get(status) or one_line(failure.output, 200) or "no message"
        cause = f"`{call}` ended with status {status} ({meaning.rstrip('.')})"
        if status in _STARTING:
            return Unreachable("FabricManagerNotReady", cause, "Try again when it has started.")
        if status in _MISCONFIGURED:
            remedy = "Set FABRIC_MODE=1 in fabricmanager.cfg, and build fmpm for its version."
            return BadInput(FabricReason.MISCONFIGURED, cause, remedy)
        return Refused("FabricManagerRefused", cause, _SEE_LOG)

    def _not_started(self, output: str) -> AgentError:
        program = self._command[0]
        if library := _LIBRARY.search(output):
            cause = f"Cannot run {program}: the library {one_line(library[1], 200)} is missing"
            remedy = "Install it, or name its folder in the agent's LD_LIBRARY_PATH."
            return BadInput(FabricReason.LIBRARY_MISSING, cause, remedy)
        cause = f"Cannot run {program}: {one_line(output, 200) or 'it ended with status 127'}"
        return BadInput(FabricReason.FMPM_MISSING, cause, _BUILD_IT)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            cause = f"The output of {self._command[0]} makes no sense: {error}"
            raise BadInput(FabricReason.GARBLED, cause, "Check [fabric] fmpm.") from None
