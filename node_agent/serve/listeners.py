"""Opens the API's sockets, each with its own threaded server."""

import contextlib
import json
import logging
import os
import socket
import ssl
import stat
from collections.abc import Callable
from typing import Any

from cheroot import server as http
from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

from node_agent.clients.sockets import short_path
from node_agent.conf.api import ApiOptions, host_and_port
from node_agent.conf.settings import Settings
from node_agent.model.errors import BadInput
from node_agent.serve.connections import OpenConnections
from node_agent.threads import call_with_timeout

LOG = logging.getLogger(__name__)

Application = Callable[..., Any]

_THREADS = 20
"""Enough to fence sixteen cards at once, and still answer the probes."""
_IDLE_SECONDS = 10
_HEADER_BYTES = 16384
_PIECE_BYTES = 65536
_DISCARDED_BYTES = 32 << 20
"""An oversized body is read up to this size, so that its sender receives the error."""
_REASONS = {
    "408": "Timeout",
    "413": "RequestTooLarge",
    "414": "RequestTooLarge",
    "500": "Unexpected",
}
_TLS_OPTIONS = ("tls_cert_file", "tls_key_file", "tls_client_ca_file")


class _ChunkedBody(http.ChunkedRFile):
    """A chunked body that is read in pieces. cheroot would hold each chunk in memory whole."""

    _left = 0

    def _fetch(self) -> None:
        if self.closed:
            return
        if not self._left:
            self._left = int(self.rfile.readline(_HEADER_BYTES).partition(b";")[0], 16)
            self.bytes_read += self._left
            if self._left < 0 or self.bytes_read > self.maxlen:
                raise ValueError("The chunk is too large")
            if not self._left:
                self.closed = True
                return
        if not (piece := self.rfile.read(min(self._left, _PIECE_BYTES))):
            raise ValueError("The chunk is cut short")
        self.buffer += piece
        self._left -= len(piece)
        if not self._left and self.rfile.read(2) != b"\r\n":
            raise ValueError("The chunk has no line end")


class _Gateway(wsgi.Gateway_10):
    def __init__(self, request: Any) -> None:
        if request.chunked_read:
            request.rfile = _ChunkedBody(request.conn.rfile, request.server.max_request_body_size)
        super().__init__(request)


class _Request(http.HTTPRequest):
    def send_headers(self) -> None:
        """Discard in pieces what the application has not read. cheroot would read it whole."""
        while getattr(self.rfile, "remaining", 0) > 0 and self.rfile.read(_PIECE_BYTES):
            pass
        super().send_headers()

    def simple_response(self, status: str, msg: str = "") -> None:
        """Send cheroot's own errors in the same JSON format as the application's."""
        code, _, phrase = status.partition(" ")
        reason = _REASONS.get(code, "BadRequest")
        body = json.dumps({"reason": reason, "message": msg or phrase})
        head = f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\n"
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.conn.wfile.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())


class _Connection(http.HTTPConnection):
    RequestHandlerClass = _Request
    is_admitted = False

    def close(self) -> None:
        self.server.connections.forget(self)
        super().close()


class _Server(wsgi.Server):
    ConnectionClass = _Connection
    max_request_body_size = _DISCARDED_BYTES
    max_request_header_size = _HEADER_BYTES
    expiration_interval = 5  # The default wakes an idle process twice a second.

    def __init__(self, address: Any, application: Application) -> None:
        super().__init__(
            address,
            application,
            numthreads=_THREADS,
            server_name="node-agent",
            request_queue_size=64,
            timeout=_IDLE_SECONDS,
        )
        self.gateway = _Gateway
        self.connections = OpenConnections()

    def process_conn(self, conn: Any) -> None:
        """Give a worker only a connection that has sent something. cheroot gives it every one."""
        if conn.is_admitted:
            self.connections.set_busy(conn)
            super().process_conn(conn)
        elif self.connections.admit(conn):
            conn.is_admitted = True
            self.put_conn(conn)
        else:
            conn.close()

    def error_log(self, msg: str = "", level: int = 20, traceback: bool = False) -> None:
        """Log only at debug level, since these are clients' failed handshakes and disconnects."""
        LOG.debug("%s", msg, exc_info=traceback)

    @staticmethod
    def bind_socket(socket_: socket.socket, bind_addr: Any) -> socket.socket:
        if socket_.family == socket.AF_UNIX:
            os.fchmod(socket_.fileno(), 0o600)
        socket_.bind(bind_addr)
        return socket_


class _MutualTls(BuiltinSSLAdapter):
    def wrap(self, sock: socket.socket) -> tuple[ssl.SSLSocket, dict[str, str]]:
        """Wrap a socket, leaving the handshake to a worker so that no client blocks another."""
        secured = self.context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return secured, {"wsgi.url_scheme": "https"}


def bind(
    settings: Settings, whole: Application, probes: Application, local: bool
) -> list[wsgi.Server]:
    """Open the configured sockets, and the unix socket if `local`. `serve` then answers them."""
    options, servers = settings.api, list[wsgi.Server]()
    if options.listen:
        servers.append(_on_tcp("[api] listen", options.listen, whole, _mutual_tls(options)))
    if options.metrics_listen:
        servers.append(_on_tcp("[api] metrics_listen", options.metrics_listen, probes))
    if local and (server := _on_unix_socket(settings, whole)):
        servers.append(server)
    return servers


def bind_own(option: str, address: str, api: ApiOptions, application: Application) -> wsgi.Server:
    """Open a port for a feature's own server. It needs a client certificate if the API has TLS."""
    return _on_tcp(option, address, application, _mutual_tls(api) if api.tls_cert_file else None)


def _on_tcp(
    option: str, address: str, application: Application, tls: _MutualTls | None = None
) -> _Server:
    server = _Server(host_and_port(address), application)
    server.ssl_adapter = tls
    try:
        _prepare(server)
    except OSError as error:
        cause = f"Cannot listen on {option} = {address}: {str(error).rpartition(' -- ')[2]}"
        raise BadInput("BadConfiguration", cause, "Choose a free port of this host.") from None
    return server


def _on_unix_socket(settings: Settings, application: Application) -> _Server | None:
    """Open the unix socket. A failure is only a warning unless the path was configured."""
    path = settings.api_socket
    try:
        with short_path(path) as short:
            _refuse_if_taken(short)
            server = _Server(short, application)
            _prepare(server)
            os.chmod(path, 0o660)
    except OSError as error:
        cause = f"Cannot serve the API on {path}: {error.strerror or error}"
        problem = BadInput("BadConfiguration", cause, "Set [api] socket to another path.")
        if settings.api.socket:
            raise problem from None
        LOG.warning("%s", problem)
        return None
    return server


def _refuse_if_taken(path: str) -> None:
    """Raise unless the path is free or a stale socket, since cheroot deletes whatever is there."""
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise OSError(0, "something other than a socket is there")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            probe.connect(path)
        raise OSError(0, "another process serves there")


def _prepare(server: _Server) -> None:
    """Prepare the server on a daemon thread, so that its workers are daemon threads too."""
    call_with_timeout(server.prepare, None, "api")


def _mutual_tls(options: ApiOptions) -> _MutualTls:
    paths = {name: getattr(options, name) for name in _TLS_OPTIONS}
    if missing := [name for name in _TLS_OPTIONS if not paths[name]]:
        raise BadInput(
            "BadConfiguration",
            f"TLS needs client certificates too, and [api] {', '.join(missing)} is not set",
            "Set all three, or use metrics_listen for the probes and metrics alone.",
        )
    for name in _TLS_OPTIONS:
        if not os.access(paths[name], os.R_OK):
            cause = f"Cannot read [api] {name} = {paths[name]}"
            raise BadInput("BadConfiguration", cause, "Check the path and its permissions.")
    try:
        adapter = _MutualTls(*paths.values(), private_key_password="")
    except OSError as error:
        cause = f"The files in the TLS options of [api] cannot be used: {error}"
        remedy = "Give a certificate, its key without a passphrase, and a CA, all as PEM."
        raise BadInput("BadConfiguration", cause, remedy) from None
    adapter.context.verify_mode = ssl.CERT_REQUIRED
    return adapter
