"""Answers the operator: onboarding, maintenance and termination, each with its own controller."""

from node_agent.agent.agent import Agent
from node_agent.agent.routes import ChangeArguments
from node_agent.agent.runner import DONE, Requeue
from node_agent.features.lifecycle import decommission, onboarding_fence, verdicts
from node_agent.features.lifecycle.drain_controller import DrainController
from node_agent.features.lifecycle.onboard import run_checks
from node_agent.model.check import Check
from node_agent.model.hypervisor import DECOMMISSIONED, ONBOARDED
from node_agent.model.lifecycle import Decommission
from node_agent.model.outcome import Verdict
from node_agent.policy import usage
from node_agent.state.locks import OPERATION

_RETRY_SECONDS = 10.0


class OperatorController:
    """Runs the lifecycle steps that the operator asks for. Each runs when its inputs change."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._facts = agent.observed.hypervisor
        self._onboarding = agent.runner.controller("onboarding", self._onboard)
        self._decommissioning = agent.runner.controller("decommission", self._decommission)
        self._drain = DrainController(agent)
        self._last_checks: dict[str | None, list[Check]] = {}
        """The last results, by the operator's onboarding that they belong to."""
        self._facts.subscribe(self.on_change)

    def on_change(self) -> None:
        """Wake the controllers that the latest snapshot or Hypervisor concerns."""
        facts = self._facts.value
        snapshot = self._agent.scanner.current
        if not (facts and snapshot):
            return
        lifecycle = snapshot.lifecycle
        # A failed onboarding is not tried again at each scan, since its test mdev causes one.
        cards = frozenset(snapshot.health.gpus)
        self._onboarding.observe(
            (facts.onboarding, facts.terminating, cards, snapshot.is_withdrawn)
        )
        is_leaving = facts.terminating or lifecycle.decommission
        holders = usage.host_in_use(snapshot, with_placement=False) if is_leaving else None
        self._decommissioning.observe(
            (facts.terminating, lifecycle.decommission, holders, snapshot.is_withdrawn)
        )
        if facts.maintenance or self._drain.has_work(snapshot):
            self._drain.wake()

    def on_resync(self) -> None:
        self._onboarding.wake()
        self._decommissioning.wake()

    def stop(self) -> None:
        self._drain.stop()

    def _onboard(self) -> Requeue:
        agent = self._agent
        facts = self._facts.value
        state = agent.store.read()
        if not (facts and agent.scanner.current) or state.withdrawn:
            return DONE
        onboarding = None if facts.terminating else facts.onboarding
        onboarding_fence.follow(agent, onboarding)
        if onboarding not in (None, agent.store.read().lifecycle.onboarding):
            earlier = self._last_checks.get(onboarding, ())
            result = run_checks(agent, all_again=False, earlier=earlier)
            self._last_checks = {onboarding: result.checks}
            verdicts.log_if_new(
                ONBOARDED, state.lifecycle.verdicts.get(ONBOARDED), result.verdict()
            )
        return DONE

    def _decommission(self) -> Requeue:
        agent = self._agent
        facts = self._facts.value
        snapshot = agent.scanner.current
        state = agent.store.read()
        stage = state.lifecycle.decommission
        if not (facts and snapshot) or state.withdrawn or stage is Decommission.DONE:
            return DONE
        if not (facts.terminating or stage):
            verdicts.record(agent, DECOMMISSIONED, None)
            return DONE
        # While the host itself shows a holder, the servers need not be asked.
        if in_the_way := usage.host_in_use(snapshot, with_placement=False):
            verdicts.record(agent, DECOMMISSIONED, Verdict.from_error(in_the_way[0].error()))
            return DONE
        if not self._is_still_wanted():
            return DONE
        result = decommission.decommission.run(agent, ChangeArguments())
        verdict = decommission.verdict(result)
        if agent.store.read().lifecycle.verdicts.get(DECOMMISSIONED) == verdict:
            verdicts.log_if_new(
                DECOMMISSIONED, state.lifecycle.verdicts.get(DECOMMISSIONED), verdict
            )
        else:  # A refusal has changed nothing, not even the condition.
            verdicts.record(agent, DECOMMISSIONED, verdict)
        return _RETRY_SECONDS if result.errors else DONE

    def _is_still_wanted(self) -> bool:
        """Whether to decommission now.

        It waits for the lock, since a command's decommission looks interrupted until it has ended.
        """
        store = self._agent.store
        with store.exclusively(OPERATION):
            stage = store.read().lifecycle.decommission
        terminating = bool(self._facts.value and self._facts.value.terminating)
        return stage is Decommission.STARTED or (stage is None and terminating)
