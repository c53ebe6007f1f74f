"""Sets each GPU up from a declared layout, and restores it after every reboot."""

import os

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler, Source
from node_agent.conf.settings import Settings
from node_agent.control.rights import Need, Right
from node_agent.features.layout.settings import RESTART_FILE, LayoutOptions
from node_agent.model.hypervisor import LAYOUT_APPLIED


class LayoutFeature(Feature):
    """The feature that adds the `layout` command, and the controller behind `[layout] file`."""

    options = (LayoutOptions,)
    commands = ("layout",)
    conditions = (LAYOUT_APPLIED,)
    need = Need("[layout] file", tuple(Right), "layout.conf", "layout")

    def is_enabled(self, settings: Settings) -> bool:
        return bool(settings.of(LayoutOptions).file)

    def source(self, agent: Agent) -> Source:
        from node_agent.features.layout.source import LayoutSource

        return LayoutSource(agent)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.layout.controller import LayoutController

        return LayoutController(agent)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.layout import commands

        commands.add_commands(command_line)


class LayoutLeftoversFeature(Feature):
    """The feature that takes the place of layouts where they have been switched off."""

    def is_enabled(self, settings: Settings) -> bool:
        has_restarted_nova = os.path.exists(os.path.join(settings.state_path, RESTART_FILE))
        return has_restarted_nova and not settings.of(LayoutOptions).file

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.layout.abandoned import AbandonedRestart

        return AbandonedRestart(agent)
