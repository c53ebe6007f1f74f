"""Notices when a dirty card's allocation ends, or its provider is made anew."""

import contextlib
from typing import NamedTuple

from node_agent.agent.agent import Agent
from node_agent.agent.runner import DONE, Requeue
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Topic
from node_agent.model.use import Stage, Use
from node_agent.policy import reuse

_SHORTEST_PAUSE = 0.25
_WAITING_PAUSE = 3.0
_SHARE_OF_AGE = 1 / 30


class _Watched(NamedTuple):
    use: Use
    generation: int


class AllocationWatch:
    """Polls the provider of each dirty card that has no guest, since nothing announces either."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clock = agent.runner.clock
        self._controller = agent.runner.controller("allocations", self._poll)
        self._watched: dict[str, _Watched] = {}
        """The cards by their provider's UUID."""
        self._asked_at: dict[str, float] = {}

    def on_snapshot(self, snapshot: Snapshot) -> None:
        providers = reuse.pci_providers(snapshot)
        # Allocations are not read without the guests, and an outage is retried anyway.
        is_blind = snapshot.usage.unknown.keys() & {Topic.GUESTS, Topic.ALLOCATIONS}
        self._watched = {
            providers[card].uuid: _Watched(use, providers[card].generation)
            for card, use in snapshot.uses.items()
            if card in providers and use.is_dirty and use.stage is not Stage.IN_USE
            if use.awaits_cleaning or not is_blind
        }
        self._controller.observe(self._watched)

    def _poll(self) -> Requeue:
        watched = self._watched
        now = self._clock.monotonic()
        self._asked_at = {uuid: self._asked_at.get(uuid, now) for uuid in watched}
        waits = []
        for uuid, card in watched.items():
            pause = self._pause(card.use)
            if self._asked_at[uuid] + pause <= now:
                self._asked_at[uuid] = now
                self._ask(uuid, card)
            waits.append(self._asked_at[uuid] + pause - now)
        return min(waits, default=DONE)

    def _ask(self, uuid: str, card: _Watched) -> None:
        expected = card.generation, not card.use.awaits_cleaning
        with contextlib.suppress(AgentError):  # The publisher reports an outage.
            if self._agent.scanner.allocations.client.activity(uuid) != expected:
                self._agent.publishing.check_placement()

    def _pause(self, use: Use) -> float:
        """An allocation mostly ends within seconds of its guest. One that has leaked never does."""
        if use.awaits_cleaning:
            return _WAITING_PAUSE
        pause = max((self._clock.time() - use.since) * _SHARE_OF_AGE, _SHORTEST_PAUSE)
        return min(pause, self._agent.settings.discovery.interval)
