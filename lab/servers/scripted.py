"""Servers that answer wrongly: always alike, very slowly, or with the request's own secrets."""

import contextlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from lab.servers.loopback import Loopback, QuietHandler

Script = Callable[[QuietHandler, bytes], object]
"""Answers a request, given its handler and its body."""


class Scripted(Loopback):
    """A server that answers every request by its script, which a test may replace."""

    def __init__(self, script: Script) -> None:
        self.script = script
        server = self

        class Handler(QuietHandler):
            def play(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with contextlib.suppress(OSError):
                    server.script(self, body)

            do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = play  # noqa: N815

        super().__init__(Handler)


def always(status: int, content: bytes, kind: str = "application/json") -> Script:
    return lambda client, _: client.answer(status, kind, content)


def echo(status: int) -> Script:
    """Repeat the request in an error that has Keystone's, Placement's and Kubernetes' form."""

    def script(client: QuietHandler, body: bytes) -> None:
        names = ("Authorization", "X-Auth-Token")
        text = " ".join((*(client.headers.get(name, "") for name in names), body.decode()))
        error = {"message": text, "error": {"message": text}, "errors": [{"detail": text}]}
        if status:
            client.answer(status, "application/json", json.dumps(error).encode())
        else:
            client.wfile.write(text.encode() + b"\r\n")

    return script


_OPENINGS = {
    "headers": b"HTTP/1.1 200 OK\r\nServer: ",
    "body": b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n",
    "chunks": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffff\r\n",
    "handshake": b"\x16\x03\x03\x3f\x00",
}
SLOW_PARTS = tuple(_OPENINGS)


class Trickling(Loopback):
    """A server that sends one part of its answer a byte at a time, for up to `seconds`."""

    def __init__(self, part: str, pause: float, seconds: float) -> None:
        self.outlasted = False
        """Whether a client has stayed until the server gave up."""
        self._closing = threading.Event()
        server = self

        class Handler(QuietHandler):
            def handle(self) -> None:
                with contextlib.suppress(OSError):
                    self.connection.recv(65536)
                    self.connection.sendall(_OPENINGS[part])
                    for _ in range(round(seconds / pause)):
                        if server._closing.wait(pause):
                            return
                        self.connection.sendall(b" ")
                    server.outlasted = True

        super().__init__(Handler)
        if part == "handshake":
            self.url = self.url.replace("http", "https")

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        super().__exit__()


def kubeconfig_for(cluster: dict[str, Any], user: dict[str, Any]) -> dict[str, Any]:
    return {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user}],
    }


def write_kubeconfig(path: Path, server: str, user: dict[str, Any], **cluster: Any) -> Path:
    """Write a kubeconfig. An underscore in a keyword stands for a hyphen."""
    fields = {name.replace("_", "-"): str(value) for name, value in cluster.items()}
    path.write_text(yaml.safe_dump(kubeconfig_for({"server": server, **fields}, user)))
    return path
