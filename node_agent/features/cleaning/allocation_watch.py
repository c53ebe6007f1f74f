"""Notices when a dirty card's allocation ends, or its provider is made anew."""

import contextlib
import time

from node_agent.agent.agent import Agent
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Topic
from node_agent.model.use import Stage, Use
from node_agent.policy import reuse
from node_agent.threads import Trigger, spawn

_SHORTEST_PAUSE = 0.25
_WAITING_PAUSE = 3.0
_SHARE_OF_AGE = 1 / 30


class AllocationWatch:
    """Polls the provider of each dirty card that has no guest, since nothing announces either."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._trigger = Trigger()
        self._watched: dict[str, tuple[Use, int]] = {}
        """The card's use and the known generation, by provider UUID."""

    def start(self) -> None:
        spawn("allocations", self._run)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        providers = reuse.pci_providers(snapshot)
        # Allocations are not read without the guests, and an outage is retried anyway.
        is_blind = snapshot.usage.unknown.keys() & {Topic.GUESTS, Topic.ALLOCATIONS}
        watched = {
            providers[card].uuid: (use, providers[card].generation)
            for card, use in snapshot.uses.items()
            if card in providers and use.stage not in (Stage.CLEAN, Stage.IN_USE)
            if use.has_no_tenant or not is_blind
        }
        if watched != self._watched:
            self._watched = watched
            self._trigger.pull()

    def _run(self) -> None:
        asked_at: dict[str, float] = {}
        while True:
            watched, now = self._watched, time.monotonic()
            asked_at = {uuid: asked_at.get(uuid, now) for uuid in watched}
            due = {uuid: at + self._pause(watched[uuid][0]) for uuid, at in asked_at.items()}
            for uuid in (each for each, at in due.items() if at <= now):
                asked_at[uuid], (use, generation) = now, watched[uuid]
                with contextlib.suppress(AgentError):  # The publisher reports an outage.
                    if self._agent.activity_of(uuid) != (generation, not use.has_no_tenant):
                        self._agent.publishing.check_placement()
            self._trigger.wait(max(min(due.values()) - now, 0) if due else None)

    def _pause(self, use: Use) -> float:
        """An allocation mostly ends within seconds of its guest. One that has leaked never does."""
        if use.has_no_tenant:
            return _WAITING_PAUSE
        pause = max((time.time() - use.since) * _SHARE_OF_AGE, _SHORTEST_PAUSE)
        return min(pause, self._agent.settings.discovery.interval)
