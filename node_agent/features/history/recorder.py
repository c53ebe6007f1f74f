"""Writes the history, from every saved scan and from what other features have done."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.model.errors import AgentError
from node_agent.model.history import History
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line

if TYPE_CHECKING:
    from node_agent.features.history.logbook import Logbook
    from node_agent.features.history.model import Kind

LOG = logging.getLogger(__name__)

_LINE_CHARACTERS, _MOST_LINES = 400, 60


class Recorder(Source):
    """The history's writer. A command that only reads never imports more of it than this."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._last_failure: str | None = None

    def remember(self, snapshot: Snapshot, history: History) -> None:
        self._attempt(lambda: self._logbook.follow(snapshot, history))

    def add(
        self, address: PciAddress, kind: "Kind", message: str, lines: Sequence[str] = ()
    ) -> None:
        """Record what a feature has done to a card."""
        from node_agent.features.history.model import Event
        from node_agent.features.history.policy import events

        state = self._agent.builder.stored
        if self._agent.dry_run or not (card := state.history.card(address) if state else None):
            return
        kept = tuple(one_line(line, _LINE_CHARACTERS) for line in lines[:_MOST_LINES])
        identity, slot = events.identity_of(card), events.slot_of(card)
        event = Event(time.time(), address, identity, kind, one_line(message, 1000), kept)
        self._attempt(
            lambda: self._logbook.update(slot, lambda log: events.with_events(log, [event]))
        )

    @cached_property
    def _logbook(self) -> "Logbook":
        from node_agent.features.history.logbook import Logbook

        return Logbook(self._agent.settings.state_path)

    def _attempt(self, write: Callable[[], object]) -> None:
        """A full disk must stop no fence. A later scan records what still holds."""
        try:
            write()
        except AgentError as error:
            if str(error) != self._last_failure:
                LOG.warning("The history cannot be written. %s", error)
            self._last_failure = str(error)
