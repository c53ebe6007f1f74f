"""Answers the operator: onboarding, maintenance, Evictions and termination."""

import logging
import math
import time
from collections.abc import Callable

from node_agent.agent.agent import Agent
from node_agent.agent.routes import ChangeArguments
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.features.fleet.policy import report
from node_agent.features.fleet.preflight import plan_drain
from node_agent.features.fleet.status import describe_mobility
from node_agent.features.lifecycle import conditions, onboarding_fence
from node_agent.features.lifecycle.decommission import decommission
from node_agent.features.lifecycle.decommission import verdict as decommission_verdict
from node_agent.features.lifecycle.evictions import EvictionClient
from node_agent.features.lifecycle.model import Eviction
from node_agent.features.lifecycle.onboard import run_checks
from node_agent.features.lifecycle.policy import leaving
from node_agent.features.lifecycle.settings import LifecycleOptions
from node_agent.model import hypervisor as names
from node_agent.model.errors import AgentError
from node_agent.model.lifecycle import Decommission, Lifecycle
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import timestamp
from node_agent.policy import status
from node_agent.publish.publisher import HypervisorFacts
from node_agent.state.locks import OPERATION
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0


class OperatorController:
    """Runs the lifecycle steps that the operator asks for.

    A step runs again when its inputs have changed, or its timer has expired.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._store = agent.store
        self._facts = agent.observed.hypervisor
        self._trigger = Trigger()
        self._api = KubernetesApi(agent.settings.kubernetes)
        self._evictions = EvictionClient(
            self._api,
            agent.settings.host,
            lambda: str(self._facts.wait().group),
            self._trigger.pull,
        )
        self._last_runs: dict[str, tuple[object, float]] = {}
        self._resyncs = 0
        self._for_evictions: dict[str, Verdict] = {}
        self._last_problem: str | None = None
        self._facts.subscribe(self._trigger.pull)

    def start(self) -> None:
        self._evictions.start()
        spawn("lifecycle", self._run)

    def stop(self) -> None:
        self._api.close()

    def wake(self) -> None:
        self._trigger.pull()

    def resync(self) -> None:
        self._resyncs += 1
        self.wake()

    def _run(self) -> None:
        pause = None
        while True:
            self._trigger.wait(pause)
            problems = []
            for step in (self._onboard, self._preflight, self._decommission):
                try:
                    self._run_step(step)
                except AgentError as error:
                    problems.append(str(error))
                except Exception:
                    LOG.exception("A lifecycle step failed unexpectedly")
            problem = " ".join(problems) or None
            if problem and problem != self._last_problem:
                LOG.warning("lifecycle: %s", problem)
            self._last_problem = problem
            now = time.monotonic()
            times = [at - now for _, at in self._last_runs.values() if now < at < math.inf]
            if problem:
                times.append(_RETRY_SECONDS)
            pause = min(times, default=None)

    def _run_step(self, step: Callable[[HypervisorFacts, Lifecycle, Snapshot], None]) -> None:
        facts, snapshot, state = self._facts.value, self._agent.current, self._store.read()
        if facts and snapshot and not state.withdrawn:
            step(facts, state.lifecycle, snapshot)

    def _is_due(self, name: str, inputs: object, again_in: float = math.inf) -> bool:
        """Whether a step should run. If so, record its inputs and when it is due again."""
        last, at = self._last_runs.get(name, (None, 0.0))
        if last == inputs and time.monotonic() < at:
            return False
        self._last_runs[name] = inputs, time.monotonic() + again_in
        return True

    def _onboard(self, facts: HypervisorFacts, lifecycle: Lifecycle, _: Snapshot) -> None:
        agent, onboarding = self._agent, None if facts.terminating else facts.onboarding
        onboarding_fence.follow(agent, onboarding)
        now = self._store.read().lifecycle
        # It is retried at each resync and not at each scan, since the test mdev causes a scan.
        inputs = (onboarding, now.fenced_cards, self._resyncs)
        if onboarding not in (None, now.onboarding) and self._is_due("onboard", inputs):
            result = run_checks(agent, all_again=False)
            _log(
                conditions.ONBOARDED, lifecycle.verdicts.get(conditions.ONBOARDED), result.verdict()
            )

    def _preflight(self, facts: HypervisorFacts, lifecycle: Lifecycle, snapshot: Snapshot) -> None:
        known = self._evictions.known
        evictions = [each for each in known or () if each.is_running]
        if not (facts.maintenance or evictions):
            self._last_runs.pop("preflight", None)
            if known is not None:
                self._record(conditions.EVICTABLE, None)
            return
        inputs = (
            facts.maintenance,
            [each.name for each in evictions],
            describe_mobility(self._agent.settings, snapshot).get("guests"),
        )
        interval = self._agent.settings.of(LifecycleOptions).preflight_interval
        if self._is_due("preflight", inputs, interval):
            self._for_evictions = self._plan(snapshot)
            if conditions.STOP_START not in self._for_evictions:
                self._last_runs["preflight"] = inputs, time.monotonic() + _RETRY_SECONDS
        self._record(conditions.EVICTABLE, self._for_evictions[conditions.EVICTABLE])
        for eviction in evictions:
            self._update_eviction(eviction)

    def _plan(self, snapshot: Snapshot) -> dict[str, Verdict]:
        try:
            drain = plan_drain(self._agent.settings, lambda: snapshot)
        except AgentError as error:
            return {conditions.EVICTABLE: Verdict(None, error.reason, str(error))}
        return {
            conditions.EVICTABLE: report.verdict(drain),
            conditions.STOP_START: report.stop_and_start(drain),
        }

    def _update_eviction(self, eviction: Eviction) -> None:
        verdicts = {conditions.EVICTABLE: None, conditions.STOP_START: None} | self._for_evictions
        now = timestamp(time.time())
        wanted = status.conditions(verdicts, eviction.conditions, now, limit=names.MESSAGE_LIMIT)
        if any(
            not each.items() <= eviction.conditions.get(each["type"], {}).items() for each in wanted
        ):
            self._evictions.apply_conditions(eviction, wanted)

    def _decommission(
        self, facts: HypervisorFacts, lifecycle: Lifecycle, snapshot: Snapshot
    ) -> None:
        if lifecycle.decommission is Decommission.DONE:
            return
        if not (facts.terminating or lifecycle.decommission):
            self._record(conditions.DECOMMISSIONED, None)
            return
        # While the host itself shows a holder, the servers need not be asked.
        if obstacles := leaving.in_use(snapshot, leaving.HOST_ALONE):
            self._last_runs.pop("decommission", None)
            self._record(conditions.DECOMMISSIONED, Verdict.from_error(obstacles[0]))
            return
        if self._is_due("decommission", self._resyncs, _RETRY_SECONDS) and self._is_still_wanted():
            result = decommission.run(self._agent, ChangeArguments())
            self._record(conditions.DECOMMISSIONED, decommission_verdict(result), lifecycle)

    def _is_still_wanted(self) -> bool:
        """Whether to decommission now.

        It waits for the lock, since a command's decommission looks interrupted until it has ended.
        """
        with self._store.exclusively(OPERATION):
            stage = self._store.read().lifecycle.decommission
        terminating = bool(self._facts.value and self._facts.value.terminating)
        return stage is Decommission.STARTED or (stage is None and terminating)

    def _record(self, name: str, verdict: Verdict | None, before: Lifecycle | None = None) -> None:
        """Store or clear a condition's verdict. The Hypervisor's publisher reads it from there."""
        verdicts = self._store.read().lifecycle.verdicts
        if verdict:
            _log(name, (before.verdicts if before else verdicts).get(name), verdict)
        if verdicts.get(name) != verdict:
            with self._store.update() as state:
                if verdict:
                    state.lifecycle.verdicts[name] = verdict
                else:
                    state.lifecycle.verdicts.pop(name, None)


def _log(name: str, before: Verdict | None, verdict: Verdict) -> None:
    if verdict != before:
        LOG.log(logging.INFO if verdict.ok else logging.WARNING, "%s: %s", name, verdict.message)
