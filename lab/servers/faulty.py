"""A proxy that spoils a share of the requests that pass through it."""

import contextlib
import random
import socket
import struct
import threading
import time
from collections import Counter

import requests

from lab.servers.base import Server
from lab.servers.loopback import Loopback, QuietHandler

FAULTS = ("refusal", "hang", "cut reply", "429", "5xx", "lost acknowledgement")
HANG_SECONDS = 1.5


class FaultyProxy(Loopback):
    def __init__(self, upstream: Server, seed: int) -> None:
        self.share = 0.0
        self.only: tuple[str, ...] = FAULTS
        self.injected: Counter[str] = Counter()
        self._chance = random.Random(seed)
        self._lock = threading.Lock()
        proxy = self

        class Handler(QuietHandler):
            protocol_version = "HTTP/1.1"

            def relay(self) -> None:
                self.close_connection = True
                with contextlib.suppress(OSError):
                    proxy._relay(self, upstream)

            def end_headers(self) -> None:
                self.send_header("Connection", "close")
                super().end_headers()

            do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = relay  # noqa: N815

        super().__init__(Handler)

    def _draw(self) -> str | None:
        with self._lock:
            if self._chance.random() >= self.share:
                return None
            fault = self._chance.choice(self.only)
            self.injected[fault] += 1
            return fault

    def _relay(self, client: QuietHandler, upstream: Server) -> None:
        body = client.rfile.read(int(client.headers.get("Content-Length", 0)))
        fault = self._draw()
        if fault == "refusal":
            client.connection.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        elif fault == "hang":
            time.sleep(HANG_SECONDS)
        elif fault == "5xx":
            client.answer(self._chance.choice((500, 502, 503, 504)), "text/html", b"<h1>Sorry</h1>")
        elif fault == "429":
            client.answer(429, "text/plain", b"Too many requests", {"Retry-After": "1"})
        else:
            with requests.Session() as session:
                session.trust_env = False
                reply = session.request(
                    client.command,
                    upstream.url + client.path,
                    data=body,
                    headers=dict(client.headers),
                    verify=upstream.http.verify,
                    stream=True,
                )
                _pass_on(client, reply, fault)


def _pass_on(client: QuietHandler, reply: requests.Response, fault: str | None) -> None:
    if fault == "lost acknowledgement":
        return
    client.send_response(reply.status_code)
    for name in ("Content-Type", "ETag"):
        if name in reply.headers:
            client.send_header(name, reply.headers[name])
    if reply.status_code in (204, 304):
        client.end_headers()
        return
    client.send_header("Transfer-Encoding", "chunked")
    client.end_headers()
    for chunk in reply.iter_content(None):
        framed = b"%x\r\n%s\r\n" % (len(chunk), chunk)
        if fault:
            client.wfile.write(framed[: len(framed) // 2])
            return
        client.wfile.write(framed)
    client.wfile.write(b"0\r\n\r\n")
