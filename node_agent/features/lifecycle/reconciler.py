"""Removes test mdevs that a crash has left, and runs the operator's controller in the service."""

from typing import TYPE_CHECKING

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.features.lifecycle import onboarding_fence, smoke_tests
from node_agent.features.lifecycle.settings import LifecycleOptions
from node_agent.model.outcome import Change
from node_agent.model.snapshot import Snapshot
from node_agent.state.locks import OPERATION
from node_agent.threads import spawn

if TYPE_CHECKING:
    from node_agent.features.lifecycle.controller import OperatorController


class LifecycleReconciler(Reconciler):
    """A reconciler that always removes leftover test mdevs, and can run the controller.

    The controller needs Kubernetes and `[lifecycle] enabled`.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._controller: OperatorController | None = None
        self._has_scanned = False
        settings = agent.settings
        self._answers = settings.kubernetes.enabled and settings.of(LifecycleOptions).enabled
        self.fence_sources = (onboarding_fence.SOURCE,) if self._answers else ()

    def sync(self, result: Changes) -> None:
        facts = self._agent.observed.hypervisor.value
        if self._answers and facts and not self._controller:
            onboarding_fence.follow(self._agent, None if facts.terminating else facts.onboarding)
        if self._clean_up():
            self._agent.reread(cards=True)

    def start(self) -> None:
        if self._answers and not self._agent.dry_run:
            from node_agent.features.lifecycle.controller import OperatorController

            self._controller = OperatorController(self._agent)
            self._controller.start()

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if not self._has_scanned:
            self._has_scanned = True
            self._clean_up_later()
        if self._controller:
            self._controller.wake()

    def on_resync(self) -> None:
        self._clean_up_later()
        if self._controller:
            self._controller.resync()

    def stop(self) -> None:
        if self._controller:
            self._controller.stop()

    def _has_test_mdevs(self) -> bool:
        snapshot = self._agent.current
        return bool(snapshot and snapshot.lifecycle.test_mdevs) and not self._agent.dry_run

    def _clean_up(self) -> bool:
        """Remove the recorded test mdevs, and return whether any was removed."""
        if not self._has_test_mdevs():
            return False
        with self._agent.store.exclusively(OPERATION):
            removed = smoke_tests.clean_up(self._agent)
        for name in removed:
            self._agent.report(Change("host", "stop test mdev", name))
        return bool(removed)

    def _clean_up_later(self) -> None:
        """Clean up in a new thread, since the kernel or another operation can block it."""
        if self._has_test_mdevs():
            spawn("test-mdevs", lambda: Changes.none(False).attempt(self._clean_up))
