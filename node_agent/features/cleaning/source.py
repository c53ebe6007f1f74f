"""Tells the core which cards are cleaned between tenants."""

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.features.cleaning.policy import scope
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution
from node_agent.model.use import Cleaner
from node_agent.state.instance import Instance


class CleaningSource(Source):
    """Names the cards whose use the core is to record."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def contribute(self, snapshot: Snapshot) -> Contribution:
        settings = self._agent.settings
        cards = scope.cards(snapshot, settings.placement.builds_tree)
        is_running = self._agent.is_service or Instance(settings.state_path).has_live_service()
        findings = tuple(scope.findings(snapshot, cards))
        return Contribution(findings=findings, cleaner=Cleaner(cards, is_running))
