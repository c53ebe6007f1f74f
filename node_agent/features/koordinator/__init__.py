"""Publishes the GPUs in the Device object that Koordinator schedules from."""

from node_agent.agent.agent import Agent
from node_agent.agent.feature import Feature
from node_agent.agent.parts import Reconciler
from node_agent.conf.settings import Settings
from node_agent.features.koordinator.settings import KoordinatorOptions

SYNCED = "GPUKoordinatorSynced"


class KoordinatorFeature(Feature):
    """The feature that adds the Device object's publisher and its condition."""

    options = (KoordinatorOptions,)
    conditions = (SYNCED,)

    def is_enabled(self, settings: Settings) -> bool:
        return settings.of(KoordinatorOptions).enabled

    def reconciler(self, agent: Agent) -> Reconciler:
        from node_agent.features.koordinator.publisher import KoordinatorReconciler

        return KoordinatorReconciler(agent, SYNCED)
