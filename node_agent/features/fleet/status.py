"""Publishes what this host has free and what its guests need, for its own drain and others'."""

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.conf.settings import Settings
from node_agent.features.fleet.policy import mobility
from node_agent.model.hypervisor import StatusPart
from node_agent.model.plain_json import Json
from node_agent.model.provider import NOT_READ_YET
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor.context import offering_context


class MobilityStatus(Reconciler):
    """A reconciler that adds `mobility` to `status.gpu`."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        is_starting = snapshot.placement and snapshot.placement.error is NOT_READ_YET
        if is_starting and "mobility" in published and not snapshot.lifecycle.decommission:
            return StatusPart({"mobility": published["mobility"]})  # A restart writes nothing.
        return StatusPart({"mobility": describe_mobility(self._agent.settings, snapshot)})


def describe_mobility(settings: Settings, snapshot: Snapshot) -> Json:
    context = offering_context(snapshot, settings.placement.builds_tree)
    return mobility.describe(context, settings.nova.version)
