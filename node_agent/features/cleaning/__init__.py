"""Cleans a card between tenants, and resets a faulty one."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler, Source
from node_agent.conf.settings import Settings
from node_agent.features.cleaning.settings import CleaningOptions


class CleaningFeature(Feature):
    """The feature that adds `clean` and `reset`, and the controller behind `[cleaning] enabled`."""

    options = (CleaningOptions,)
    commands = ("clean", "reset")

    def is_enabled(self, settings: Settings) -> bool:
        return settings.of(CleaningOptions).enabled

    def source(self, agent: Agent) -> Source:
        from node_agent.features.cleaning.source import CleaningSource

        return CleaningSource(agent)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.cleaning.controller import CleaningController

        return CleaningController(agent)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.cleaning import commands

        commands.add_commands(command_line)
