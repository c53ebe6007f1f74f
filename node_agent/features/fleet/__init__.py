"""Plans drains and counts the fleet's GPUs, from what each host publishes for that purpose."""

from collections.abc import Sequence
from typing import Any

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler
from node_agent.agent.routes import Route


class FleetFeature(Feature):
    """The feature that answers questions about many hosts, and publishes this host's part."""

    commands = ("preflight", "fleet", "rollout", "explain", "reslice")

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.fleet.status import FleetStatus

        return FleetStatus(agent)

    def routes(self) -> Sequence[Route[Any, Any]]:
        from node_agent.features.fleet.preflight import preflight

        return (preflight,)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.fleet import commands, reslice_command

        commands.add_commands(command_line)
        reslice_command.add_command(command_line)
