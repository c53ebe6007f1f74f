"""The scheduler extender. Go's structs have no JSON tags, so the keys are capitalised."""

import json
import logging
from typing import Any

import falcon

from node_agent.conf.kubernetes import KubernetesOptions
from node_agent.conf.settings import Settings
from node_agent.features.kubelet.policy import scoring
from node_agent.features.kubelet.policy.scoring import Summary
from node_agent.model.errors import AgentError
from node_agent.model.text import one_line
from node_agent.serve import errors, listeners
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

MAX_BODY_BYTES = 256 << 20
"""Without nodeCacheCapable, the scheduler sends every candidate's whole Node."""


def start(settings: Settings, address: str) -> None:
    application, extender = errors.application(), Extender(settings.kubernetes)
    for name in ("filter", "prioritize", "healthz", "readyz"):
        application.add_route(f"/{name}", extender, suffix=name)
    server = listeners.bind_own("[extender] listen", address, settings.api, application)
    server.max_request_body_size = MAX_BODY_BYTES
    spawn("extender", server.serve)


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
        given, wanted, nodes = self._parse(request)
        unresolvable = {
            name: each.problem for name, each in nodes.items() if each.problem and wanted
        }
        short = {
            name: why
            for name, each in nodes.items()
            if name not in unresolvable and (why := scoring.shortage(each, wanted))
        }
        fit = [name for name in nodes if name not in unresolvable and name not in short]
        whole = None
        if given.get("nodes"):
            by_name = {each["metadata"]["name"]: each for each in given["nodes"]["items"] or ()}
            whole = {"items": [by_name[name] for name in fit]}
        reply.media = {
            "Nodes": whole,
            "NodeNames": None if whole else fit,
            "FailedNodes": short,
            "FailedAndUnresolvableNodes": unresolvable,
            "Error": "",
        }

    def on_post_prioritize(self, request: falcon.Request, reply: falcon.Response) -> None:
        _, wanted, nodes = self._parse(request)
        reply.media = [{"Host": n, "Score": s} for n, s in scoring.scores(nodes, wanted).items()]

    def on_get_healthz(self, _: falcon.Request, reply: falcon.Response) -> None:
        reply.media = {"status": "ok"}

    def on_get_readyz(self, request: falcon.Request, reply: falcon.Response) -> None:
        if self._informer:
            self._cache()
        self.on_get_healthz(request, reply)

    def _parse(self, request: falcon.Request) -> tuple[dict[str, Any], int, dict[str, Summary]]:
        """Return the body, how many GPUs the pod wants, and the candidate nodes by name."""
        try:
            # Go ignores the case of keys, and its older structs had them in lower case.
            given = {key.lower(): value for key, value in json.loads(request.stream.read()).items()}
            return given, scoring.gpus_wanted(given["pod"]), self._nodes(given)
        except (AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError) as error:
            detail = f": {one_line(str(error), 200)}" if isinstance(error, ValueError) else ""
            cause = f"The body must be JSON with Pod, and Nodes or NodeNames{detail}."
            raise falcon.HTTPError(400, title="BadRequest", description=cause) from None

    def _nodes(self, given: dict[str, Any]) -> dict[str, Summary]:
        if given.get("nodes"):
            return {
                n["metadata"]["name"]: scoring.of_node(n) for n in given["nodes"]["items"] or ()
            }
        if not isinstance(names := given["nodenames"], list):
            raise TypeError
        cache = self._cache()
        return {name: cache.get(name, scoring.MISSING) for name in names}

    def _cache(self) -> dict[str, Summary]:
        if self._informer is None or self._informer.objects is None:
            cause = (
                "The extender has not listed the nodes. Check [kubernetes] kubeconfig, and its log."
            )
            raise falcon.HTTPError(503, title="NodesUnknown", description=cause)
        return self._informer.objects
