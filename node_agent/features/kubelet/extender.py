"""The scheduler extender. Go's structs have no JSON tags, so the keys are capitalised."""

import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

import falcon
from msgspec import Raw

from node_agent.conf.kubernetes import KubernetesOptions
from node_agent.conf.settings import Settings
from node_agent.features.kubelet import extender_request
from node_agent.features.kubelet.policy import scoring
from node_agent.features.kubelet.policy.scoring import Summary
from node_agent.model.errors import AgentError
from node_agent.model.text import one_line
from node_agent.serve import arguments, errors, listeners, memory
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

_DISCARDED_BYTES = 1 << 30
"""An oversized body is read up to this size, so that its sender receives the error."""
_SMALL_BYTES = 256 << 10
_WAIT_SECONDS = 30


def start(settings: Settings, address: str) -> None:
    memory.reduce_footprint()
    application, extender = errors.application(), Extender(settings.kubernetes)
    for name in ("filter", "prioritize", "healthz", "readyz"):
        application.add_route(f"/{name}", extender, suffix=name)
    limited = _one_large_request_at_a_time(application)
    server = listeners.bind_own("[extender] listen", address, settings.api, limited)
    server.max_request_body_size = _DISCARDED_BYTES
    spawn("extender", server.serve)


def _one_large_request_at_a_time(application: listeners.Application) -> listeners.Application:
    """Wrap the application. A body stays in memory until its answer has been sent."""
    lock = threading.Lock()

    def answer(environ: dict[str, Any], start_response: Any) -> Iterator[bytes]:
        size = int(environ.get("CONTENT_LENGTH") or 0)
        if size <= _SMALL_BYTES and "HTTP_TRANSFER_ENCODING" not in environ:
            yield from application(environ, start_response)
        elif lock.acquire(timeout=_WAIT_SECONDS):
            try:
                yield from application(environ, start_response)
            finally:
                lock.release()
        else:
            start_response("503 Service Unavailable", [("Content-Type", falcon.MEDIA_JSON)])
            message = "Other large requests are being answered. Set nodeCacheCapable to send less."
            yield json.dumps({"reason": "Busy", "message": message}).encode()

    return answer


class Extender:
    """The HTTP resource that filters and scores nodes for kube-scheduler."""

    def __init__(self, kubernetes: KubernetesOptions) -> None:
        self._informer = None
        if kubernetes.enabled:
            from node_agent.clients.informer import Informer
            from node_agent.clients.kubernetes import KubernetesApi

            try:
                api = KubernetesApi(kubernetes)
            except AgentError as error:
                if kubernetes.kubeconfig:
                    raise
                LOG.warning("Only requests with whole Nodes can be answered. %s", error)
                return
            self._informer = Informer(
                api,
                lambda: "/api/v1/nodes",
                (None,),
                scoring.of_node,
                lambda: None,
                metadata_only=True,
            )
            self._informer.start("nodes")

    def on_post_filter(self, request: falcon.Request, reply: falcon.Response) -> None:
        given, nodes = self._parse(request)
        wanted = given.wanted
        unresolvable = {
            name: each.problem for name, each in nodes.items() if each.problem and wanted
        }
        short = {
            name: why
            for name, each in nodes.items()
            if name not in unresolvable and (why := scoring.shortage(each, wanted))
        }
        fit = [name for name in nodes if name not in unresolvable and name not in short]
        result = {"FailedNodes": short, "FailedAndUnresolvableNodes": unresolvable, "Error": ""}
        if given.documents is None:
            reply.media = {"Nodes": None, "NodeNames": fit, **result}
        else:
            documents = [given.documents[name] for name in fit]
            reply.content_type = falcon.MEDIA_JSON
            reply.stream = _with_nodes(documents, {"NodeNames": None, **result})

    def on_post_prioritize(self, request: falcon.Request, reply: falcon.Response) -> None:
        given, nodes = self._parse(request)
        scores = scoring.scores(nodes, given.wanted)
        reply.media = [{"Host": name, "Score": score} for name, score in scores.items()]

    def on_get_healthz(self, _: falcon.Request, reply: falcon.Response) -> None:
        reply.media = {"status": "ok"}

    def on_get_readyz(self, request: falcon.Request, reply: falcon.Response) -> None:
        if self._informer:
            self._cache()
        self.on_get_healthz(request, reply)

    def _parse(
        self, request: falcon.Request
    ) -> tuple[extender_request.Request, dict[str, Summary]]:
        """Return the request, and the candidate nodes by name."""
        try:
            given = extender_request.parse(arguments.body(request, extender_request.MAX_BYTES))
        except extender_request.TooLargeError as error:
            raise falcon.HTTPError(413, title="RequestTooLarge", description=str(error)) from None
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            detail = f": {one_line(str(error), 200)}" if isinstance(error, ValueError) else ""
            cause = f"The body must be JSON with Pod, and Nodes or NodeNames{detail}."
            raise falcon.HTTPError(400, title="BadRequest", description=cause) from None
        if given.summaries is not None:
            return given, given.summaries
        cache = self._cache()
        return given, {name: cache.get(name, scoring.MISSING) for name in given.names}

    def _cache(self) -> dict[str, Summary]:
        if self._informer is None or self._informer.objects is None:
            cause = (
                "The extender has not listed the nodes. Check [kubernetes] kubeconfig, and its log."
            )
            raise falcon.HTTPError(503, title="NodesUnknown", description=cause)
        return self._informer.objects


def _with_nodes(documents: list[Raw], rest: dict[str, Any]) -> Iterator[bytes]:
    """Yield the filter's answer in pieces, so that the Nodes are never in memory twice."""
    piece = bytearray(b'{"Nodes": {"items": [')
    for number, document in enumerate(documents):
        piece += b"," if number else b""
        view = memoryview(document)
        for at in range(0, len(view), _SMALL_BYTES):
            piece += view[at : at + _SMALL_BYTES]
            if len(piece) >= _SMALL_BYTES:
                yield bytes(piece)
                piece.clear()
    yield bytes(piece) + b"]}, " + json.dumps(rest).removeprefix("{").encode()
