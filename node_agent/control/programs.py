"""Runs a vendor's or a site's program, with a timeout and a limit on what is kept of its output."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from node_agent.model.text import one_line
from node_agent.threads import spawn

_CHUNK_BYTES = 1 << 16
_LAST_OUTPUT_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Output:
    """What a program printed on both its streams, and its status."""

    command: str
    status: int | None
    """None if it did not end in time, and was killed."""
    text: str

    def __str__(self) -> str:
        said = one_line(self.text[-300:])
        end = "did not end in time" if self.status is None else f"ended with status {self.status}"
        return f"`{self.command}` {end}" + (f": {said}" if said else "")


def run(command: Sequence[str], timeout: float, keep_bytes: int, inherit: Sequence[int]) -> Output:
    """Return the end of the output, or raise OSError. `inherit` are descriptors to pass on."""
    # systemd takes any message on its socket for the service's own, and credentials stay here.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OS_", "NOTIFY_SOCKET"))}
    process = subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=kept | {"LC_ALL": "C"},
        pass_fds=inherit,
        start_new_session=True,
    )
    printed, status = bytearray(), None

    def collect() -> None:
        assert process.stdout
        with process.stdout as pipe:
            while chunk := pipe.read(_CHUNK_BYTES):
                printed.extend(chunk)
                del printed[:-keep_bytes]

    reader = spawn("program", collect)
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    reader.join(_LAST_OUTPUT_SECONDS)  # A daemon that it has started may keep the pipe open.
    name = " ".join((os.path.basename(command[0]), *command[1:]))
    return Output(name, status, bytes(printed).decode(errors="replace"))
