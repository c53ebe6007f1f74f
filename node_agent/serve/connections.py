"""Bounds the connections of one listener, so that clients cannot use up the descriptors."""

import contextlib
import socket
import threading
from typing import Any

_MOST_SILENT = 64
_MOST_OPEN = 160
"""Four listeners with so many leave a third of the usual 1,024 descriptors to the agent's work."""


class OpenConnections:
    """A new connection pushes out the one that has waited longest without sending a byte."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Any] = set()
        self._silent: dict[Any, None] = {}

    def admit(self, connection: Any) -> bool:
        with self._lock:
            if len(self._open) >= _MOST_OPEN:
                return False
            self._open.add(connection)
            self._silent[connection] = None
            if len(self._silent) > _MOST_SILENT:
                oldest = next(iter(self._silent))
                del self._silent[oldest]
                # The server then closes it. An SSLSocket's own shutdown would switch TLS off.
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(oldest.socket, socket.SHUT_RDWR)
            return True

    def set_busy(self, connection: Any) -> None:
        with self._lock:
            self._silent.pop(connection, None)

    def forget(self, connection: Any) -> None:
        with self._lock:
            self._open.discard(connection)
            self._silent.pop(connection, None)
