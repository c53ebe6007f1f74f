"""Puts all that is known of one card on one screen, with the next step."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler


class ShowFeature(Feature):
    """The feature that adds `show`, and `status.gpu.cards` for using it from elsewhere.

    It has no route, since `show` prints tenants' names, and those stay on the host.
    """

    commands = ("show",)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.show.status import CardsStatus

        return CardsStatus(agent)

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.show import commands

        commands.add_commands(command_line)
