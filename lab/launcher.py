"""Runs `node-agent` in a fork of a process that has already imported the program.

Importing takes about a second, and the tests start it a thousand times. Benchmarks, and the tests
of installing and of memory, start the real program.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from typing import IO, Any, NoReturn, Self

from lab import killing, paths

_MESSAGE_BYTES = 1 << 17
_IMPORTED_LATE = (
    *("filelock", "keystoneauth1.loading", "libvirt"),
    *("os_resource_classes", "os_traits", "oslo_log.log", "prometheus_client", "yaml"),
)
"""The libraries that the program imports only when it needs them."""


class Forked:
    """A process that the launcher has started. It has as much of Popen as the tests use."""

    def __init__(self, words: Sequence[str], reports: socket.socket) -> None:
        self.pid = int(reports.recv(16))
        self.returncode: int | None = None
        self._words = words
        self._reports = reports

    def poll(self, timeout: float = 0) -> int | None:
        if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
            with self._reports:
                self.returncode = int(self._reports.recv(16))
        return self.returncode

    def wait(self, timeout: float = 600) -> int:
        if (status := self.poll(timeout)) is None:
            raise subprocess.TimeoutExpired(self._words, timeout)
        return status

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class Launcher:
    """The process that forks."""

    def __enter__(self) -> Self:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-m", __name__]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), cwd=paths.PROJECT)
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self._process.wait()

    def start(
        self, words: Sequence[str], env: Mapping[str, str], out: IO[Any], err: IO[Any]
    ) -> Forked:
        reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = json.dumps([words, dict(env)]).encode()
            socket.send_fds(self._channel, [request], [out.fileno(), err.fileno(), theirs.fileno()])
        return Forked(words, reports)

    def run(self, words: Sequence[str], timeout: int) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            process = self.start(words, os.environ, out, err)
            try:
                status = process.wait(timeout)
            finally:
                process.kill()
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(words, status, out.read(), err.read())


def _serve() -> None:
    import node_agent

    for module in pkgutil.walk_packages(node_agent.__path__, "node_agent."):
        # gRPC does not survive a fork.
        if not module.name.startswith(("node_agent.__main__", "node_agent.features.kubelet.")):
            importlib.import_module(module.name)
    for name in _IMPORTED_LATE:
        importlib.import_module(name)
    gc.freeze()
    channel = socket.socket(fileno=os.dup(0))
    # Each child's id and the socket for its reports, by a pipe that closes at its end.
    children: dict[int, tuple[int, int]] = {}
    while True:
        for ready in select.select([channel.fileno(), *children], [], [])[0]:
            if ready in children:
                _report_end(*children.pop(ready))
                os.close(ready)
                continue
            request, descriptors, *_ = socket.recv_fds(channel, _MESSAGE_BYTES, 3)
            if not request:
                return
            out, err, reports = descriptors
            has_ended, is_alive = os.pipe()
            if (pid := os.fork()) == 0:
                channel.close()
                for descriptor in (
                    has_ended,
                    reports,
                    *children,
                    *(r for _, r in children.values()),
                ):
                    os.close(descriptor)
                _run(request, out, err)
            for descriptor in (out, err, is_alive):
                os.close(descriptor)
            os.write(reports, str(pid).encode())
            children[has_ended] = pid, reports


def _report_end(pid: int, reports: int) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(BrokenPipeError):
        os.write(reports, str(status).encode())
    os.close(reports)


def _run(request: bytes, out: int, err: int) -> NoReturn:
    from node_agent import service

    sys.argv, environment = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir("/")
    os.setpgid(0, 0)
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), out, err)):
        os.dup2(source, target)
    killing.arm()
    status = 1
    try:
        status = service.script()
    except SystemExit as stop:
        status = int(stop.code or 0)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _serve()
