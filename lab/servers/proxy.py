"""A proxy before a plain HTTP server of the lab, which lets a test act between two requests."""

import http.server
import threading
from collections.abc import Callable
from typing import Self

import requests

from lab.servers.base import Server

Hook = Callable[[str, str], int | None]
"""Takes the method and the path. A status that it returns replaces the server's answer."""


class Proxy:
    def __init__(self, upstream: Server) -> None:
        self.before: Hook = lambda method, path: None
        self.after: Hook = lambda method, path: None
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def relay(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, content = proxy.before(self.command, self.path), b""
                if status is None:
                    reply = requests.request(
                        self.command,
                        upstream.url + self.path,
                        data=body,
                        headers=dict(self.headers),
                        proxies={"http": ""},
                        timeout=30,
                    )
                    status = proxy.after(self.command, self.path) or reply.status_code
                    content = reply.content
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

            def log_message(self, *_: object) -> None:
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
