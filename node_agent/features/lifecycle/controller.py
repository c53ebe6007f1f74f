"""Answers the operator: onboarding, maintenance, Evictions and termination."""

import contextlib
import logging
import math
import time
from collections.abc import Callable

from oslo_config import cfg

from node_agent.clients.kubernetes import KubernetesApi
from node_agent.features.fleet.policy import report
from node_agent.features.fleet.preflight import preflight
from node_agent.features.lifecycle.decommission import decommission
from node_agent.features.lifecycle.decommission import verdict as decommission_verdict
from node_agent.features.lifecycle.evictions import EvictionClient
from node_agent.features.lifecycle.onboard import onboard
from node_agent.features.lifecycle.policy import access
from node_agent.model import hypervisor as names
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import Eviction
from node_agent.model.lifecycle import Decommission, Lifecycle
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import timestamp
from node_agent.policy import status
from node_agent.publish.publisher import HypervisorFacts, ObservedState
from node_agent.state.locks import OPERATION
from node_agent.state.store import Store
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0


class Controller:
    """A step is taken again when what it rests on has changed, or its time has come."""

    def __init__(
        self,
        conf: cfg.ConfigOpts,
        store: Store,
        observed: ObservedState,
        snapshot: Callable[[], Snapshot | None],
    ) -> None:
        self._conf = conf
        self._store = store
        self._facts = observed.hypervisor
        self._snapshot = snapshot
        self._trigger = Trigger()
        self._api = KubernetesApi(conf)
        self._evictions = EvictionClient(
            self._api, conf.host, lambda: str(self._facts.wait().group), self._trigger.pull
        )
        self._taken: dict[str, tuple[object, float]] = {}
        self._resyncs = 0
        self._for_evictions: dict[str, Verdict] = {}
        self._last_problem: str | None = None
        self._facts.subscribe(self._trigger.pull)

    def start(self) -> None:
        self._evictions.start()
        spawn("lifecycle", self._run)

    def stop(self) -> None:
        self._api.close()

    def after_look(self, snapshot: Snapshot, resync: bool) -> None:
        self._resyncs += resync
        self._trigger.pull()

    def _run(self) -> None:
        pause = None
        while True:
            self._trigger.wait(pause)
            problems = []
            for step in (self._onboard, self._preflight, self._decommission):
                try:
                    self._take(step)
                except AgentError as error:
                    problems.append(str(error))
                except Exception:
                    LOG.exception("A lifecycle step failed unexpectedly")
            problem = " ".join(problems) or None
            if problem and problem != self._last_problem:
                LOG.warning("lifecycle: %s", problem)
            self._last_problem = problem
            now = time.monotonic()
            times = [at - now for _, at in self._taken.values() if now < at < math.inf]
            pause = min([*times, *([_RETRY_SECONDS] if problem else [])], default=None)

    def _take(self, step: Callable[[HypervisorFacts, Lifecycle, Snapshot], None]) -> None:
        facts, snapshot, state = self._facts.value, self._snapshot(), self._store.read()
        if facts and snapshot and not state.withdrawn:
            step(facts, state.lifecycle, snapshot)

    def _is_due(self, name: str, grounds: object, again_in: float = math.inf) -> bool:
        last, at = self._taken.get(name, (None, 0.0))
        if last == grounds and time.monotonic() < at:
            return False
        self._taken[name] = grounds, time.monotonic() + again_in
        return True

    def _onboard(self, facts: HypervisorFacts, lifecycle: Lifecycle, _: Snapshot) -> None:
        wanted = facts.onboarding not in (None, lifecycle.onboarding) and not facts.terminating
        # Not at every look: the test mdev itself causes one.
        if wanted and self._is_due("onboard", (facts.onboarding, self._resyncs)):
            before = lifecycle.verdicts.get(names.ONBOARDED)
            _log(names.ONBOARDED, before, onboard(self._conf, dry_run=False).verdict())

    def _preflight(self, facts: HypervisorFacts, lifecycle: Lifecycle, snapshot: Snapshot) -> None:
        known = self._evictions.known
        evictions = [each for each in known or () if each.is_running]
        if not (facts.maintenance or evictions):
            self._taken.pop("preflight", None)
            if known is not None:
                self._record(names.EVICTABLE, None)
            return
        grounds = (
            facts.maintenance,
            [each.name for each in evictions],
            snapshot.mobility.get("guests"),
        )
        if self._is_due("preflight", grounds, self._conf.lifecycle.preflight_interval):
            self._for_evictions = self._plan(snapshot)
            if names.STOP_START not in self._for_evictions:
                self._taken["preflight"] = grounds, time.monotonic() + _RETRY_SECONDS
        self._record(names.EVICTABLE, self._for_evictions[names.EVICTABLE])
        for eviction in evictions:
            self._tell(eviction)

    def _plan(self, snapshot: Snapshot) -> dict[str, Verdict]:
        try:
            with self._store.exclusively(OPERATION):
                drain = preflight(self._conf, snapshot=snapshot)
        except AgentError as error:
            return {names.EVICTABLE: Verdict(None, error.reason, str(error))}
        return {
            names.EVICTABLE: report.verdict(drain),
            names.STOP_START: report.stop_and_start(drain),
        }

    def _tell(self, eviction: Eviction) -> None:
        verdicts = {
            name: self._for_evictions.get(name) for name in (names.EVICTABLE, names.STOP_START)
        }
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
            self._record(names.DECOMMISSIONED, None)
            return
        # While the host itself says no, the servers need not be asked.
        if obstacle := next(access.obstacles_to_leaving(snapshot, None, builds=True), None):
            self._taken.pop("decommission", None)
            self._record(names.DECOMMISSIONED, Verdict.from_error(obstacle))
            return
        if self._is_due("decommission", self._resyncs, _RETRY_SECONDS) and self._is_still_wanted():
            result = decommission(self._conf, dry_run=False)
            for change in result.changes:
                LOG.info("%s", change)
            self._record(names.DECOMMISSIONED, decommission_verdict(result), lifecycle)

    def _is_still_wanted(self) -> bool:
        """A command's decommission looks like one that was cut short, until it has ended."""
        with self._store.exclusively(OPERATION):
            stage = self._store.read().lifecycle.decommission
        terminating = bool(self._facts.value and self._facts.value.terminating)
        return stage is Decommission.STARTED or (stage is None and terminating)

    def _record(self, name: str, verdict: Verdict | None, before: Lifecycle | None = None) -> None:
        """The Hypervisor's publisher takes it from the state."""
        verdicts = self._store.read().lifecycle.verdicts
        if verdict:
            _log(name, (before.verdicts if before else verdicts).get(name), verdict)
        if verdicts.get(name) != verdict:
            with self._store.update() as state, contextlib.suppress(KeyError):
                if verdict:
                    state.lifecycle.verdicts[name] = verdict
                else:
                    del state.lifecycle.verdicts[name]


def _log(name: str, before: Verdict | None, verdict: Verdict) -> None:
    if verdict != before:
        LOG.log(logging.INFO if verdict.ok else logging.WARNING, "%s: %s", name, verdict.message)
