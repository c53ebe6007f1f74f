"""Writes the history, from every saved scan and from every task."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from node_agent.agent.agent import Agent
from node_agent.agent.parts import CardNotes, Source
from node_agent.documents import to_json
from node_agent.model.errors import AgentError
from node_agent.model.health import NextStep
from node_agent.model.history import Card, History
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import TaskEvent
from node_agent.policy.card_facts import RECENT_EVENTS
from node_agent.status import HistoryStatus

if TYPE_CHECKING:
    from node_agent.features.history.logbook import Logbook

LOG = logging.getLogger(__name__)


class Recorder(Source):
    """The history's writer. A command that only reads never imports more of it than this."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._last_failure: str | None = None
        self._lock = threading.Lock()
        """The status waits for a write that is under way, so that one change costs one update."""
        self._summary: tuple[object, HistoryStatus] | None = None

    def remember(self, snapshot: Snapshot, history: History) -> None:
        self._attempt(lambda: self._logbook.follow(snapshot, history))

    def remember_event(self, card: Card, event: TaskEvent) -> None:
        from node_agent.features.history.policy import events

        new = [events.of_task(card, event, time.time())]
        slot = events.slot_of(card)
        self._attempt(lambda: self._logbook.update(slot, lambda log: events.with_events(log, new)))

    def summary(self) -> HistoryStatus | None:
        """Return what is published of the history, or None if that cannot be read."""
        from node_agent.features.history.policy import summary

        with self._lock, contextlib.suppress(AgentError):
            stamp = self._logbook.stamp()
            if self._summary is None or self._summary[0] != stamp:
                logs = {} if self._agent.scanner.has_foreign_state() else self._logbook.read()[0]
                self._summary = stamp, summary.of_logs(logs)
            return self._summary[1]
        return None

    def describe(self, card: PciAddress) -> CardNotes:
        """Give the recent events, and a graver step where the card or its slot keeps failing."""
        from node_agent.features.history import listing
        from node_agent.features.history.policy import suspects

        try:
            past = listing.history.run(self._agent, listing.HistoryArguments(str(card)))
        except AgentError as error:
            return CardNotes(warnings=(f"The history cannot be read. {error}",))
        step = None
        for each in past.suspects:
            if each.suspect == suspects.CARD:
                step = NextStep("return", each.message)
            elif each.suspect == suspects.SLOT:
                step = NextStep("reseat", each.message)
        return CardNotes({"history": to_json(past.events[-RECENT_EVENTS:])}, step)

    @cached_property
    def _logbook(self) -> "Logbook":
        from node_agent.features.history.logbook import Logbook

        return Logbook(self._agent.settings.state_path)

    def _attempt(self, write: Callable[[], object]) -> None:
        """A full disk must stop no fence. A later scan records what still holds."""
        try:
            with self._lock:
                has_written = write()
            if has_written and self._agent.is_service:
                self._agent.publishing.status_has_changed()
        except AgentError as error:
            if str(error) != self._last_failure:
                LOG.warning("The history cannot be written. %s", error)
            self._last_failure = str(error)
