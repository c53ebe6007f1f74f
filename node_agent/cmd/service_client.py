"""Asks the running service, over its socket, to carry out a command's operation."""

import contextlib
import http.client
import json
import logging
import select
import socket
import time
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import quote, urlencode

from node_agent.agent.changes import Failure
from node_agent.agent.routes import FROM_COMMAND, Arguments, Route
from node_agent.clients.sockets import short_path
from node_agent.documents import Document, convert, to_json
from node_agent.model.errors import Unreachable
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason

LOG = logging.getLogger(__name__)
A = TypeVar("A", bound=Arguments)
R = TypeVar("R", bound=Document)

_PROBE_SECONDS = 3.0
_LONGEST_SECONDS = 120.0
_BUSY_SECONDS, _BUSY_PAUSE = 15.0, 0.1
_FAILURES = (OSError, http.client.HTTPException)


class ServiceClient:
    """A client of the service's API, which waits for an answer only while /healthz passes."""

    def __init__(self, path: str, pid: int) -> None:
        self._path = path
        self._pid = pid

    def is_answering(self) -> bool:
        """Whether the service is healthy. A hung one could carry out a request hours later."""
        try:
            if self._is_healthy():
                return True
        except TimeoutError:
            pass
        except _FAILURES:  # It has ended, is only starting, or serves no API.
            return False
        LOG.warning("The service (pid %d) hangs, so this command does the work itself.", self._pid)
        return False

    def call(self, route: Route[A, R], arguments: A) -> R:
        fields = to_json(arguments)
        path = route.path.format(**{n: quote(fields.pop(n), safe="") for n in route.path_fields})
        body = json.dumps(fields) if route.has_body else None
        if not route.has_body:
            path += "?" + urlencode({name: json.dumps(value) for name, value in fields.items()})
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            status, answer = self._request(route.method, path, body)
            if status == http.client.OK or "errors" in answer:
                return convert(answer, route.result)
            if status == http.client.INTERNAL_SERVER_ERROR:
                answer["exitStatus"] = Unreachable.exit_status
            error = convert(answer, Failure).error()
            if error.reason != Reason.OPERATION_IN_PROGRESS or time.monotonic() > deadline:
                raise error
            time.sleep(_BUSY_PAUSE)

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, Json]:
        deadline = time.monotonic() + _LONGEST_SECONDS
        try:
            with self._connection() as connection:
                connection.request(method, path, body, {FROM_COMMAND: "true"})
                while not select.select([connection.sock], [], [], _PROBE_SECONDS)[0]:
                    if time.monotonic() > deadline or not self._is_healthy():
                        raise TimeoutError
                reply = connection.getresponse()
                return reply.status, json.load(reply)
        except (*_FAILURES, ValueError):
            cause = f"The service (pid {self._pid}) took the request, and then stopped answering"
            remedy = "It may have been carried out. See the service's log, and run this again."
            raise Unreachable("ServiceNotAnswering", cause, remedy) from None

    def _is_healthy(self) -> bool:
        with self._connection() as connection:
            connection.request("GET", "/healthz")
            return connection.getresponse().status == http.client.OK

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPConnection]:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(_PROBE_SECONDS)
            with short_path(self._path) as path:
                channel.connect(path)
            connection = http.client.HTTPConnection("agent")
            connection.sock = channel
            yield connection
