"""Carries out `unfence --host` with --clear-faults or --force on the host."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import Feature
from node_agent.agent.parts import Reconciler
from node_agent.conf.settings import Settings


class RemoteUnfenceFeature(Feature):
    """The feature that answers the Hypervisor's unfence annotation."""

    def is_enabled(self, settings: Settings) -> bool:
        return settings.kubernetes.enabled

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.remote_unfence.controller import UnfenceController

        return UnfenceController(agent)
