"""Answers the lifecycle controller: is this host fit to join, and is it clean to leave?"""

from collections.abc import Sequence
from typing import Any

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler
from node_agent.agent.routes import Route
from node_agent.features.lifecycle.conditions import DECOMMISSIONED, EVICTABLE, ONBOARDED
from node_agent.features.lifecycle.settings import LifecycleOptions


class LifecycleFeature(Feature):
    """`onboard` and `decommission`, by command, by the API and for the operator."""

    options = (LifecycleOptions,)
    commands = ("onboard", "decommission")
    conditions = (ONBOARDED, EVICTABLE, DECOMMISSIONED)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.lifecycle.reconciler import LifecycleReconciler

        return LifecycleReconciler(agent)

    def routes(self) -> Sequence[Route[Any, Any]]:
        from node_agent.features.lifecycle.decommission import decommission
        from node_agent.features.lifecycle.onboard import onboard

        return onboard, decommission

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.lifecycle import commands

        commands.add_commands(command_line)
