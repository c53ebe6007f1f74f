"""Requests to the Kubernetes API server, as plain JSON.

The kubernetes package supplies the credentials and the connection pool. Its generated models
would cost memory, and know nothing of custom resources.
"""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import urllib3
import yaml
from kubernetes import client, config

from node_agent import __version__
from node_agent.clients import replies
from node_agent.clients.failures import network_cause, parse_reply
from node_agent.conf.kubernetes import KubernetesOptions
from node_agent.model.errors import AgentError, BadInput, Refused, Stale, Unreachable
from node_agent.model.text import one_line

JSON = {"Content-Type": "application/json"}
MERGE = {"Content-Type": "application/merge-patch+json"}
APPLY = {"Content-Type": "application/apply-patch+yaml"}
METADATA_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
METADATA_LIST = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}

_PAGE_SIZE = 50
_KUBECONFIG_BYTES = 4 << 20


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
        self._session: tuple[Any, urllib3.PoolManager] | None = None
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
        """Send a request. A status of 300 or more raises, unless it is in `allow`."""
        timeout = urllib3.Timeout(total=self._timeout)
        with self._send(method, path, body, headers, timeout) as (server, response):
            return self._checked(server, f"{method} {path}", response, allow)

    def pages(
        self, path: str, query: Mapping[str, str], headers: dict[str, str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield a list one page at a time, so that the whole list is never in memory."""
        more: dict[str, str] = {}
        while True:
            parameters = urlencode({**query, "limit": _PAGE_SIZE, **more})
            page = self.request("GET", f"{path}?{parameters}", headers=headers).body
            token = page["metadata"].get("continue")
            yield page
            if not token:
                return
            more = {"continue": token}

    def stream(
        self, path: str, seconds: float, headers: dict[str, str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the events of a watch that the server ends after `seconds`."""
        timeout = urllib3.Timeout(connect=self._timeout, read=seconds + self._timeout)
        with (
            self._send("GET", path, None, headers, timeout) as (server, response),
            contextlib.closing(response),
        ):
            if response.status != 200:
                self._checked(server, f"GET {path}", response, ())
            for line in replies.lines(response.stream(replies.CHUNK_BYTES)):
                yield parse_reply(line, lambda: _unreachable(server, "a watch was cut short"))

    @contextlib.contextmanager
    def _send(
        self,
        method: str,
        path: str,
        body: object,
        headers: dict[str, str] | None,
        timeout: urllib3.Timeout,
    ) -> Iterator[tuple[str, urllib3.BaseHTTPResponse]]:
        """Yield the server's address and its unread response. Network errors become Unreachable."""
        settings, pool = self._session or self._connect()
        try:
            response = pool.request(
                method,
                settings.host + path,
                body=None if body is None else json.dumps(body),
                headers=_headers(settings) | (headers or {}),
                timeout=timeout,
                retries=False,
                preload_content=False,
            )
            yield settings.host, response
        except (urllib3.exceptions.HTTPError, OSError, config.ConfigException) as error:
            self._disconnect()
            raise _unreachable(settings.host, network_cause(error)) from None

    def _checked(
        self, server: str, request: str, response: urllib3.BaseHTTPResponse, allow: tuple[int, ...]
    ) -> Reply:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(response.close)
            data = replies.read_body(response.stream(replies.CHUNK_BYTES), self._timeout)
            on_failure.pop_all()
        response.release_conn()
        wrong_server = functools.partial(_unreachable, server, "another kind of server answers")
        try:
            document = parse_reply(data, wrong_server)
        except Unreachable:
            if response.status < 300:
                raise
            document = {}  # Errors from the API server's own router are plain text.
        reply = Reply(response.status, document, response.headers.get("ETag"))
        if reply.status < 300 or reply.status in allow:
            return reply
        if reply.status == 401:
            self._disconnect()
        failure = _failure(server, request.partition("?")[0], reply)
        if isinstance(failure, Unreachable):
            failure.retry_after = replies.retry_after(response.headers.get("Retry-After"))
        raise failure

    def _connect(self) -> tuple[Any, urllib3.PoolManager]:
        settings = client.Configuration()
        try:
            if path := self._kubeconfig:
                if os.path.isfile(path) and os.path.getsize(path) > _KUBECONFIG_BYTES:
                    raise OSError(f"it is larger than {_KUBECONFIG_BYTES >> 20} MiB")
                config.load_kube_config(
                    path,
                    client_configuration=settings,
                    persist_config=False,
                    temp_file_path=self._keys.name,
                )
            else:
                config.load_incluster_config(client_configuration=settings)
        except Exception as error:  # A malformed kubeconfig surfaces as any kind of error.
            raise self._bad_credentials(error) from None
        self._session = session = settings, client.rest.RESTClientObject(settings).pool_manager
        return session

    def _disconnect(self) -> None:
        """Drop the pool. The next request reloads the credentials, in case they were rotated."""
        session, self._session = self._session, None
        if session:
            session[1].clear()

    def _bad_credentials(self, error: Exception) -> AgentError:
        if not self._kubeconfig:
            cause = "[kubernetes] kubeconfig is not set, and the agent is not in a pod"
        elif isinstance(error, config.ConfigException | OSError):
            # The library appends the faulty entry, which can include credentials.
            cause = f"Cannot use the kubeconfig {self._kubeconfig}: {str(error).partition('{')[0]}"
        else:
            mark = error.problem_mark if isinstance(error, yaml.MarkedYAMLError) else None
            place = f" at line {mark.line + 1}" if mark else ""
            cause = f"The kubeconfig {self._kubeconfig} is malformed{place}"
        remedy = "Name a working one in [kubernetes] kubeconfig, or set enabled = false there."
        return BadInput("BadConfiguration", one_line(cause), remedy)


def _headers(settings: Any) -> dict[str, str]:
    credentials = {each["key"]: each["value"] for each in settings.auth_settings().values()}
    return {
        "Accept": "application/json",
        "User-Agent": f"node-agent/{__version__}",
        **{name: value for name, value in credentials.items() if value},
    }


def _failure(server: str, request: str, reply: Reply) -> AgentError:
    message = one_line(str(reply.body.get("message", "")))
    cause = f"The Kubernetes API server answered {request} with {reply.status}: {message}"
    if "field not declared in schema" in message:
        return Stale("CRDOutdated", cause, "Update the CRD: see `node-agent generate crd-patch`.")
    if reply.status in (404, 409, 410):
        return Stale("HypervisorConflict", cause, "Something else keeps changing it; try again.")
    if reply.status in (401, 403):
        remedy = "Check the credentials, and that their role has the rights in the install manual."
        return BadInput("KubernetesDenied", cause, remedy)
    if reply.status == 429 or reply.status >= 500:
        return _unreachable(server, f"it answers {reply.status} {message}".rstrip())
    return Refused("KubernetesRefused", cause, "Check the Hypervisor CRD and admission policies.")


def _unreachable(server: str, cause: str) -> AgentError:
    return Unreachable(
        "KubernetesUnreachable",
        f"The Kubernetes API server at {server} cannot be reached ({cause})",
        "Check the network and [kubernetes] kubeconfig.",
    )
