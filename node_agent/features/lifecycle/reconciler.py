"""Runs the operator's controllers in the service, and follows an onboarding in `sync`."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.features.lifecycle import onboarding_fence
from node_agent.features.lifecycle.settings import FENCE_SOURCE, LifecycleOptions
from node_agent.model.snapshot import Snapshot

if TYPE_CHECKING:
    from node_agent.features.lifecycle.controller import OperatorController


class LifecycleReconciler(Reconciler):
    """Answers the operator, which needs Kubernetes and `[lifecycle] enabled`."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._controller: OperatorController | None = None
        settings = agent.settings
        self._answers = settings.kubernetes.enabled and settings.of(LifecycleOptions).enabled

    def fence_sources(self) -> Collection[str]:
        return (FENCE_SOURCE,) if self._answers else ()

    def sync(self, result: Changes) -> None:
        facts = self._agent.observed.hypervisor.value
        if self._answers and facts and not self._controller:
            onboarding_fence.follow(self._agent, None if facts.terminating else facts.onboarding)

    def start(self) -> None:
        if self._answers and not self._agent.dry_run:
            from node_agent.features.lifecycle.controller import OperatorController

            self._controller = OperatorController(self._agent)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if self._controller:
            self._controller.on_change()

    def on_resync(self) -> None:
        if self._controller:
            self._controller.on_resync()

    def stop(self) -> None:
        if self._controller:
            self._controller.stop()
