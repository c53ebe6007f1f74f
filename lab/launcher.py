"""Runs each `node-agent` command in a fork of a process that has already imported the program.

Importing takes about a second, and the tests run a thousand commands. Services, benchmarks and the
tests of installing start the real program.
"""

import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from typing import NoReturn, Self

from lab import paths

_MESSAGE_BYTES = 1 << 17


class Launcher:
    def __enter__(self) -> Self:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-m", __name__]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), cwd=paths.PROJECT)
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self._process.wait()

    def run(self, words: Sequence[str], timeout: int) -> subprocess.CompletedProcess[str]:
        reply, theirs = socket.socketpair()
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err, reply:
            with theirs:
                request = json.dumps([words, dict(os.environ), timeout]).encode()
                socket.send_fds(
                    self._channel, [request], [each.fileno() for each in (out, err, theirs)]
                )
            if not (status := reply.recv(16)):
                raise RuntimeError(f"{words} was killed, or did not end within {timeout} s")
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(words, int(status), out.read(), err.read())


def _serve() -> None:
    import node_agent

    for module in pkgutil.walk_packages(node_agent.__path__, "node_agent."):
        # gRPC does not survive a fork.
        if not module.name.startswith(("node_agent.__main__", "node_agent.features.kubelet.")):
            importlib.import_module(module.name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(channel, _MESSAGE_BYTES, 3))[0]:
        if os.fork() == 0:
            channel.close()
            _run(received[0], *received[1])
        for descriptor in received[1]:
            os.close(descriptor)


def _run(request: bytes, out: int, err: int, reply: int) -> NoReturn:
    from node_agent import service

    sys.argv, environment, timeout = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir("/")
    for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), out, err)):
        os.dup2(source, target)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.alarm(timeout)
    status: object = 1
    try:
        status = service.script()
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os.write(reply, str(status).encode())
    os._exit(0)


if __name__ == "__main__":
    _serve()
