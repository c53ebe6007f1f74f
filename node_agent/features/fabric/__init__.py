"""Manages the NVSwitch partitions of an HGX board, for commands, libvirt's hook and the kubelet."""

from collections.abc import Sequence
from typing import Any

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler, Source
from node_agent.agent.routes import Route
from node_agent.conf.settings import Settings
from node_agent.features.fabric.settings import READY, FabricOptions
from node_agent.model.snapshot import Snapshot
from node_agent.model.surroundings import Links


class FabricFeature(Feature):
    """The feature that adds the board as a source, the partition controller and `fabric`."""

    options = (FabricOptions,)
    commands = ("fabric",)
    conditions = (READY,)

    def is_enabled(self, settings: Settings) -> bool:
        return settings.of(FabricOptions).enabled

    def source(self, agent: Agent) -> Source:
        from node_agent.features.fabric.source import BoardSource

        def ask_for_links(snapshot: Snapshot) -> Links:
            from node_agent.features.fabric.controller import FabricController

            return agent.part(FabricController).read_links(snapshot)

        return BoardSource(agent.settings.state_path, ask_for_links)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.fabric.controller import FabricController

        return FabricController(agent)

    def check_setup(self, agent: Agent) -> None:
        from node_agent.features.fabric.manager import program

        program(agent.settings)

    def routes(self) -> Sequence[Route[Any, Any]]:
        from node_agent.features.fabric.api import ROUTES

        return ROUTES

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.fabric import commands

        commands.add_commands(command_line)
