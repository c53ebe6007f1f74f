"""Says whether the host can be drained, on the Hypervisor and on each running Eviction."""

import math

from node_agent.agent.agent import Agent
from node_agent.agent.runner import DONE, Requeue
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.features.fleet import evictability
from node_agent.features.lifecycle import verdicts
from node_agent.features.lifecycle.evictions import EvictionClient
from node_agent.features.lifecycle.model import STOP_START, Eviction
from node_agent.features.lifecycle.settings import LifecycleOptions
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import EVICTABLE, MESSAGE_LIMIT
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import timestamp
from node_agent.policy import status

_RETRY_SECONDS = 10.0


class DrainController:
    """Plans the drain when a guest changes, and every `preflight_interval`."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clock = agent.runner.clock
        self._controller = agent.runner.controller("preflight", self._reconcile)
        self._api = KubernetesApi(agent.settings.kubernetes)
        self._evictions = EvictionClient(
            self._api,
            agent.settings.host,
            lambda: str(agent.observed.hypervisor.wait().group),
            self.wake,
        )
        self._planned_for: object = None
        self._plan_expires_at = -math.inf
        self._verdicts: dict[str, Verdict | None] = {}
        self._evictions.start()

    def has_work(self, snapshot: Snapshot) -> bool:
        """Whether there is an Eviction to answer, or a condition to remove."""
        has_eviction = any(eviction.is_running for eviction in self._evictions.known or ())
        return has_eviction or EVICTABLE in snapshot.lifecycle.verdicts

    def wake(self) -> None:
        self._controller.wake()

    def stop(self) -> None:
        self._api.close()

    def _reconcile(self) -> Requeue:
        agent = self._agent
        facts = agent.observed.hypervisor.value
        snapshot = agent.scanner.current
        if not (facts and snapshot) or snapshot.is_withdrawn:
            return DONE
        known = self._evictions.known
        running = [eviction for eviction in known or () if eviction.is_running]
        if not (facts.maintenance or running):
            self._planned_for = None
            if known is not None and EVICTABLE in snapshot.lifecycle.verdicts:
                verdicts.record(agent, EVICTABLE, None)
            return DONE
        guests = evictability.guests_to_move(agent.settings, snapshot)
        inputs = facts.maintenance, [eviction.name for eviction in running], guests
        if inputs != self._planned_for or self._clock.monotonic() >= self._plan_expires_at:
            self._plan(snapshot)
            self._planned_for = inputs
        verdicts.record(agent, EVICTABLE, self._verdicts[EVICTABLE])
        for eviction in running:
            self._update(eviction)
        return max(self._plan_expires_at - self._clock.monotonic(), 0)

    def _plan(self, snapshot: Snapshot) -> None:
        settings = self._agent.settings
        try:
            evictable, stop_and_start = evictability.judge(settings, snapshot)
        except AgentError as error:
            self._verdicts = {EVICTABLE: Verdict(None, error.reason, str(error)), STOP_START: None}
            lifetime = _RETRY_SECONDS
        else:
            self._verdicts = {EVICTABLE: evictable, STOP_START: stop_and_start}
            lifetime = settings.of(LifecycleOptions).preflight_interval
        self._plan_expires_at = self._clock.monotonic() + lifetime

    def _update(self, eviction: Eviction) -> None:
        now = timestamp(self._clock.time())
        wanted = status.conditions(self._verdicts, eviction.conditions, now, limit=MESSAGE_LIMIT)
        is_published = all(
            condition.items() <= eviction.conditions.get(condition["type"], {}).items()
            for condition in wanted
        )
        if not is_published:
            self._evictions.apply_conditions(eviction, wanted)
