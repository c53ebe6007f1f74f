"""Tells the core which cards are cleaned between tenants."""

import shutil

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.features.cleaning import state
from node_agent.features.cleaning.policy import scope
from node_agent.features.cleaning.settings import CleaningOptions
from node_agent.host.attributes import Attributes
from node_agent.model.finding import Code, Finding
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.usage import Contribution
from node_agent.model.use import Cleaner
from node_agent.state.instance import Instance

_LOCKDOWN = "sys/kernel/security/lockdown"


class CleaningSource(Source):
    """Names the cards whose use the core is to record."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def contribute(self, snapshot: Snapshot) -> Contribution:
        settings = self._agent.settings
        cards = scope.cards(snapshot, settings.placement.builds_tree)
        is_running = self._agent.is_service or Instance(settings.state_path).has_live_service()
        findings = list(scope.findings(snapshot, cards))
        if snapshot.host.gpus and self._is_locked_down(snapshot.host.signals.boot):
            findings.append(scope.under_lockdown())
        command = settings.of(CleaningOptions).command
        if command and not shutil.which(command[0]):
            message = f"[cleaning] command is {one_line(command[0])}, which cannot be run."
            remedy = "Install it where the service sees it. Until then, every cleaning fails."
            findings.append(Finding(Code.CLEANING_COMMAND_MISSING, None, message, remedy))
        return Contribution(findings=tuple(findings), cleaner=Cleaner(cards, is_running))

    def _is_locked_down(self, boot: str | None) -> bool:
        """A pod may not see the kernel's level, so a refusal in this boot counts too."""
        if levels := Attributes(self._agent.sources.root).line(_LOCKDOWN):
            return "[none]" not in levels
        stored = self._agent.scanner.builder.stored
        records = map(state.record_of, stored.history.cards if stored else ())
        return boot is not None and any(record.locked_down_in == boot for record in records)
