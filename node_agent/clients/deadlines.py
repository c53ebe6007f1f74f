"""Makes a read timeout hold for a whole answer.

A socket's timeout starts again with each byte, so a slow server could take for ever. A TLS
handshake needs no help, since Python already times it as a whole.
"""

import functools
import http.client
import io
import socket
import time
from typing import Any

import urllib3


def enforce(manager: urllib3.PoolManager) -> None:
    """Give each answer through `manager` one read timeout for its headers and body together."""
    classes = manager.pool_classes_by_scheme
    manager.pool_classes_by_scheme = {name: _timed(pool) for name, pool in classes.items()}


@functools.cache
def _timed(pool: Any) -> Any:
    if pool.ConnectionCls.response_class is _Response:
        return pool
    base = pool.ConnectionCls
    connection = type(base.__name__, (base,), {"response_class": _Response})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **keywords: Any) -> None:
        super().__init__(sock, *arguments, **keywords)
        # urllib3 wraps the socket of a TLS proxy in an object whose timeout works alike.
        if seconds := sock.gettimeout():
            self.fp = io.BufferedReader(_Reader(self.fp.detach(), sock, seconds))


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: socket.socket, seconds: float) -> None:
        self._raw = raw
        self._socket = sock
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError
        self._socket.settimeout(remaining)
        try:
            return self._raw.readinto(buffer)
        finally:
            self._socket.settimeout(self._seconds)

    def fileno(self) -> int:
        return self._raw.fileno()

    def close(self) -> None:
        self._raw.close()
        super().close()
