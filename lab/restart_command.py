"""A `[nova] restart_command` that calls a function of the test's."""

import http.server
import threading
from collections.abc import Callable
from typing import Self


class RestartCommand:
    """The function returns why nova-compute did not start, which the command then prints."""

    def __init__(self, restart: Callable[[], str | None]) -> None:
        self.restart = restart
        self.count = 0
        outer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                outer.count += 1
                failure = outer.restart()
                self.send_response(500 if failure else 200)
                self.end_headers()
                self.wfile.write((failure or "").encode())

            def log_message(self, *_: object) -> None:
                pass

        self._server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.line = f"curl --silent --fail-with-body --noproxy * -X POST {url}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
