"""Publishes what this host has free and what its guests need, and its heartbeat."""

from collections.abc import Sequence

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.conf.settings import Settings
from node_agent.documents import to_json
from node_agent.features.fleet.policy import counts, hypervisors, mobility
from node_agent.features.fleet.status_documents import Mobility
from node_agent.model.hypervisor import StatusPart
from node_agent.model.plain_json import Json
from node_agent.model.provider import NOT_READ_YET
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor.context import offering_context
from node_agent.publish.publisher import Publisher


class FleetStatus(Reconciler):
    """A reconciler that adds `mobility` and `counts` to `status.gpu`, and keeps the Lease."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def publishers(self) -> Sequence[Publisher]:
        if not self._agent.settings.kubernetes.enabled:
            return ()
        from node_agent.features.fleet.heartbeat import Heartbeat

        return (Heartbeat(self._agent),)

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        is_starting = snapshot.placement and snapshot.placement.error is NOT_READ_YET
        if is_starting and "mobility" in published and not snapshot.lifecycle.decommission:
            described = published["mobility"]  # A restart writes nothing.
        else:
            described = to_json(describe_mobility(self._agent.settings, snapshot))
        facts = self._agent.observed.hypervisor.value
        own = {
            "metadata": {"name": self._agent.settings.host},
            "spec": {"maintenance": facts and (facts.maintenance or facts.onboarding)},
            "status": {"gpu": {"mobility": described}},
        }
        host = hypervisors.HostParser().parse(own)
        return StatusPart({"mobility": described, "counts": counts.of_host(host)})


def describe_mobility(settings: Settings, snapshot: Snapshot) -> Mobility:
    context = offering_context(snapshot, settings.placement.builds_tree)
    return mobility.describe(
        context, settings.nova.version, settings.nova.skips_hypervisor_version_check
    )
