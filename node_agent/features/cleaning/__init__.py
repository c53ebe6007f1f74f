"""Cleans a card between tenants, and resets a faulty one."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler, Source
from node_agent.conf.settings import Settings
from node_agent.control.rights import Need, Right
from node_agent.features.cleaning.settings import FENCE_SOURCE, CleaningOptions
from node_agent.model.pci import PciAddress


class CleaningFeature(Feature):
    """The feature that adds `clean` and `reset`, and the controller behind `[cleaning] enabled`."""

    options = (CleaningOptions,)
    commands = ("clean", "reset")
    recovers = (FENCE_SOURCE,)
    need = Need("[cleaning] enabled", tuple(Right), "cleaning.conf", "privileged")

    def is_enabled(self, settings: Settings) -> bool:
        return settings.of(CleaningOptions).enabled

    def source(self, agent: Agent) -> Source:
        from node_agent.features.cleaning.source import CleaningSource

        return CleaningSource(agent)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.cleaning.controller import CleaningController

        return CleaningController(agent)

    def recover(self, agent: Agent, card: PciAddress) -> None:
        from node_agent.features.cleaning import repair

        repair.restore(agent, card)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.cleaning import commands

        commands.add_commands(command_line)
