"""Serves /healthz, /readyz and /metrics."""

import falcon
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from node_agent.agent.agent import Agent
from node_agent.agent.loop import ReconcileLoop


class Probes:
    """The probe and metrics endpoints. An outage of Placement or Kubernetes fails no probe."""

    def __init__(self, agent: Agent, loop: ReconcileLoop) -> None:
        self._agent = agent
        self._loop = loop

    def add_to(self, application: falcon.App[falcon.Request, falcon.Response]) -> None:
        for name in ("healthz", "readyz", "metrics"):
            application.add_route(f"/{name}", self, suffix=name)

    def on_get_healthz(self, _: falcon.Request, reply: falcon.Response) -> None:
        if self._loop.is_stuck:
            raise falcon.HTTPServiceUnavailable(
                title="Stuck", description="The agent has stopped scanning the host. Restart it."
            )
        reply.media = {"status": "ok"}

    def on_get_readyz(self, request: falcon.Request, reply: falcon.Response) -> None:
        snapshot = self._agent.scanner.current
        if snapshot is None or snapshot.host.sysfs_problem:
            raise falcon.HTTPServiceUnavailable(
                title="NotReady", description="The host has not been read. See the agent's log."
            )
        self.on_get_healthz(request, reply)

    def on_get_metrics(self, _: falcon.Request, reply: falcon.Response) -> None:
        reply.content_type = CONTENT_TYPE_PLAIN_0_0_4
        reply.data = generate_latest(self._agent.metrics.registry)
