"""Requests to the Kubernetes API server, as plain JSON.

The kubernetes package supplies the credentials and the connection pool. Its generated models
would cost memory, and know nothing of custom resources.
"""

import contextlib
import functools
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import urllib3
from kubernetes import config

from node_agent.clients import replies
from node_agent.clients.failures import is_hang_up, network_cause, parse_reply, retry_read
from node_agent.clients.kubernetes_login import KubernetesLogin
from node_agent.conf.kubernetes import KubernetesOptions
from node_agent.model.errors import (
    AgentError,
    BadInput,
    ConnectionClosed,
    Refused,
    Stale,
    Unreachable,
)
from node_agent.model.text import one_line, without_secrets

LOG = logging.getLogger(__name__)

JSON = {"Content-Type": "application/json"}
MERGE = {"Content-Type": "application/merge-patch+json"}
APPLY = {"Content-Type": "application/apply-patch+yaml"}
METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
METADATA_LIST = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}

_PAGE_SIZE, _SMALL_OBJECTS_PAGE = 50, 1000
_OTHER_SERVER = "another kind of server answers"
_ROUTERS_404 = (b"", b"404 page not found")
# The API server passes on etcd's refusal of a large object as a 500.
_TOO_LARGE = ("request is too large", "message larger than max")
# Past this size the API server stops reading a request, so its 413 may never arrive.
_REQUEST_BYTES = 3 << 20


class _AnswerTooLarge(Unreachable):
    """An answer is past the limit. A shorter page may fit."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A response of the API server, with its body parsed."""

    status: int
    body: dict[str, Any]
    etag: str | None = None


class KubernetesApi:
    """A connection pool to the API server, which reloads its credentials after a failure."""

    def __init__(self, options: KubernetesOptions) -> None:
        self._kubeconfig = options.kubeconfig
        self._timeout = options.timeout
        # Keys that a kubeconfig holds inline are written out for the TLS library.
        try:
            self._keys = tempfile.TemporaryDirectory(prefix="node-agent-")
        except OSError:  # A full disk must not stop a fence.
            self._keys = tempfile.TemporaryDirectory(prefix="node-agent-", dir="/dev/shm")
        self._login: KubernetesLogin | None = None
        with contextlib.suppress(Unreachable):  # A plugin that has failed is run again later.
            self._connect()

    def close(self) -> None:
        self._keys.cleanup()

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        allow: tuple[int, ...] = (),
    ) -> Reply:
        """Send a request. A status of 300 or more raises, unless it is in `allow`.

        An error in `allow` counts only if it is the API server's own, and not a proxy's.
        """
        timeout = urllib3.Timeout(total=self._timeout)

        def send() -> Reply:
            with self._send(method, path, body, headers, timeout) as (login, response):
                return self._checked(login, f"{method} {path}", response, allow)

        return retry_read(method, send)

    def pages(
        self,
        path: str,
        query: Mapping[str, str],
        headers: dict[str, str] | None = None,
        size: int = _PAGE_SIZE,
    ) -> Iterator[dict[str, Any]]:
        """Yield a list one page at a time, so that the whole list is never in memory."""
        more: dict[str, str] = {}
        while True:
            parameters = urlencode({**query, "limit": size, **more})
            try:
                page = self.request("GET", f"{path}?{parameters}", headers=headers).body
            except _AnswerTooLarge:
                if size == 1:
                    raise
                size //= 2
                continue
            token = page["metadata"].get("continue")
            yield page
            if not token:
                return
            more = {"continue": token}

    def list_if_allowed(self, path: str) -> Iterator[dict[str, Any]] | None:
        """Yield small objects, in long pages. Return None if they may not be listed."""
        status = self.request("GET", f"{path}?limit=1", allow=(403, 404)).status
        pages = self.pages(path, {}, size=_SMALL_OBJECTS_PAGE) if status == 200 else ()
        return None if status == 403 else (each for page in pages for each in page["items"])

    def stream(
        self, path: str, seconds: float, headers: dict[str, str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the events of a watch that the server ends after `seconds`."""
        timeout = urllib3.Timeout(connect=self._timeout, read=seconds + self._timeout)
        with (
            self._send("GET", path, None, headers, timeout) as (login, response),
            contextlib.closing(response),
        ):
            if response.status != 200:
                self._checked(login, f"GET {path}", response, ())
            cut_short = functools.partial(_unreachable, login.server, "a watch was cut short")
            for line in replies.lines(response.stream(replies.CHUNK_BYTES), replies.MAX_JSON_BYTES):
                yield parse_reply(replies.read_json([line]), cut_short)

    @contextlib.contextmanager
    def _send(
        self,
        method: str,
        path: str,
        body: object,
        headers: dict[str, str] | None,
        timeout: urllib3.Timeout,
    ) -> Iterator[tuple[KubernetesLogin, urllib3.BaseHTTPResponse]]:
        """Yield the login and the unread response. Network errors become Unreachable."""
        login = self._login or self._connect()
        content = None if body is None else json.dumps(body, separators=(",", ":"))
        try:
            response = login.pool.request(
                method,
                login.server + path,
                body=content,
                headers=login.headers() | (headers or {}),
                timeout=timeout,
                retries=False,
                preload_content=False,
            )
            LOG.debug("Kubernetes answers %s %s with %d", method, path, response.status)
            yield login, response
        except replies.TooLargeError as error:
            raise _unreachable(login.server, network_cause(error), _AnswerTooLarge) from None
        except (urllib3.exceptions.HTTPError, OSError, config.ConfigException) as error:
            self._disconnect()
            if len(content or "") > _REQUEST_BYTES and is_hang_up(error):
                request = f"{method} {path.partition('?')[0]}"
                message = f"it takes no more than {_REQUEST_BYTES >> 20} MiB"
                raise _failure(login.server, request, 413, message) from None
            kind = ConnectionClosed if is_hang_up(error) else Unreachable
            raise _unreachable(login.server, network_cause(error, login.secrets), kind) from None
        except BadInput:  # The credentials may have been corrected by the next request.
            self._disconnect()
            raise

    def _checked(
        self,
        login: KubernetesLogin,
        request: str,
        response: urllib3.BaseHTTPResponse,
        allow: tuple[int, ...],
    ) -> Reply:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(response.close)
            data = replies.read_json(response.stream(replies.CHUNK_BYTES))
            on_failure.pop_all()
        response.release_conn()
        status = response.status
        wrong_server = functools.partial(_unreachable, login.server, _OTHER_SERVER)
        try:
            document = parse_reply(data, wrong_server)
        except Unreachable:
            if status < 300:
                raise
            document = {}  # Errors from the API server's own router are plain text.
        is_own = status < 400 or document.get("kind") == "Status" or "Audit-Id" in response.headers
        if status == 404 and not is_own and data.strip() in _ROUTERS_404:
            # Every Go server has this page, and a gateway may drop the header.
            is_own = request != "GET /version" and self._serves_version()
        if status == 404 and not is_own:
            raise _unreachable(login.server, f"{_OTHER_SERVER} 404")
        if status < 300 or (status in allow and is_own):
            return Reply(status, document, response.headers.get("ETag"))
        message = one_line(without_secrets(str(document.get("message", "")), login.secrets))
        document.clear()  # The error's traceback would keep it in memory.
        failure = _failure(login.server, request.partition("?")[0], status, message)
        if isinstance(failure, Unreachable):
            failure.retry_after = replies.retry_after(response.headers.get("Retry-After"))
        raise failure

    def _serves_version(self) -> bool:
        return "gitVersion" in self.request("GET", "/version").body

    def _connect(self) -> KubernetesLogin:
        self._login = login = KubernetesLogin(self._kubeconfig, self._keys.name)
        return login

    def _disconnect(self) -> None:
        """Drop the pool. The next request reloads the credentials, in case they were rotated."""
        login, self._login = self._login, None
        if login:
            login.pool.clear()


def _failure(server: str, request: str, status: int, message: str) -> AgentError:
    cause = f"The Kubernetes API server answered {request} with {status}: {message}"
    if "field not declared in schema" in message:
        return Stale("CRDOutdated", cause, "Update the CRD: see `node-agent generate crd-patch`.")
    if status == 413 or (status == 500 and any(words in message for words in _TOO_LARGE)):
        return Refused(
            "KubernetesTooLarge",
            f"The Kubernetes API server refused {request} as too large ({message or status})",
            "Look for what has made the object grow, such as vendor files, and at the limit on "
            "requests of any proxy before the server.",
        )
    if status in (404, 409, 410):
        return Stale("HypervisorConflict", cause, "Something else keeps changing it; try again.")
    if status in (401, 403):
        remedy = "Check the credentials, and that their role has the rights in the install manual."
        return BadInput("KubernetesDenied", cause, remedy)
    if status == 429 or status >= 500:
        return _unreachable(server, f"it answers {status} {message}".rstrip())
    return Refused("KubernetesRefused", cause, "Check the Hypervisor CRD and admission policies.")


def _unreachable(server: str, cause: str, kind: type[Unreachable] = Unreachable) -> AgentError:
    return kind(
        "KubernetesUnreachable",
        f"The Kubernetes API server at {server} cannot be reached ({cause})",
        "Check the network and [kubernetes] kubeconfig.",
    )
