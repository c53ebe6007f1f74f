"""Checks for the lifecycle operator that a host is fit to join, or clean to leave."""

from collections.abc import Sequence
from typing import Any

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine, Feature
from node_agent.agent.parts import Reconciler
from node_agent.agent.routes import Route
from node_agent.features.lifecycle.settings import FENCE_SOURCE, LifecycleOptions
from node_agent.model.hypervisor import DECOMMISSIONED, EVICTABLE, ONBOARDED
from node_agent.model.pci import PciAddress


class LifecycleFeature(Feature):
    """The feature that adds `onboard` and `decommission`, as commands, routes and conditions."""

    options = (LifecycleOptions,)
    commands = ("onboard", "decommission")
    conditions = (ONBOARDED, EVICTABLE, DECOMMISSIONED)
    recovers = (FENCE_SOURCE,)

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.lifecycle.reconciler import LifecycleReconciler

        return LifecycleReconciler(agent)

    def recover(self, agent: Agent, card: PciAddress) -> None:
        from node_agent.features.lifecycle import smoke_tests

        smoke_tests.clean_up(agent, card)

    def routes(self) -> Sequence[Route[Any, Any]]:
        from node_agent.features.lifecycle.decommission import decommission
        from node_agent.features.lifecycle.onboard import onboard

        return onboard, decommission

    def add_commands(self, command_line: CommandLine) -> None:
        from node_agent.features.lifecycle import commands

        commands.add_commands(command_line)
