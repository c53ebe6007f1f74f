"""Keeps what has happened to each card and each slot, across reboots and replacements."""

from collections.abc import Sequence
from typing import Any

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler, Source
from node_agent.agent.routes import Route


class HistoryFeature(Feature):
    """The feature that records events, and adds `history` as a command and a route."""

    commands = ("history",)

    def source(self, agent: Agent) -> Source:
        from node_agent.features.history.recorder import Recorder

        return Recorder(agent)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.history.status import PublishedHistory

        return PublishedHistory(agent)

    def routes(self) -> Sequence[Route[Any, Any]]:
        from node_agent.features.history.listing import history

        return (history,)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.history import commands

        commands.add_commands(command_line)
