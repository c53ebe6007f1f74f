"""Publishes each card's slot, identity, offers and next step."""

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.model.hypervisor import StatusPart
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.policy import card_facts


class CardsStatus(Reconciler):
    """A reconciler that adds `cards` to `status.gpu`."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        builds = self._agent.settings.placement.builds_tree
        return StatusPart({"cards": card_facts.describe(snapshot, builds)})
