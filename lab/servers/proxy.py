"""A proxy before a plain HTTP server of the lab, which lets a test act between two requests."""

from collections.abc import Callable

import requests

from lab.servers.base import Server
from lab.servers.loopback import Loopback, QuietHandler

Hook = Callable[[str, str], int | None]
"""Takes the method and the path. A status that it returns replaces the server's answer."""

HANG_UP = -1
"""In place of a status, this closes the connection without an answer."""


class Proxy(Loopback):
    def __init__(self, upstream: Server) -> None:
        self.before: Hook = lambda method, path: None
        self.after: Hook = lambda method, path: None
        self.headers: dict[str, str] = {}
        """What it adds to each request."""
        proxy = self

        class Handler(QuietHandler):
            def relay(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, content = proxy.before(self.command, self.path), b""
                if status is None:
                    reply = requests.request(
                        self.command,
                        upstream.url + self.path,
                        data=body,
                        headers=dict(self.headers) | proxy.headers,
                        proxies={"http": ""},
                        timeout=30,
                    )
                    status = proxy.after(self.command, self.path) or reply.status_code
                    content = reply.content
                if status != HANG_UP:
                    self.answer(status, "application/json", content)

            do_GET = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

        super().__init__(Handler)
