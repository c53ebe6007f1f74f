"""Takes a card for a reset: refuse, lock, fence, ask again, record, and at the end lift."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from node_agent.agent import work
from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.features.cleaning import obstacles, wiring
from node_agent.features.cleaning.device import Device
from node_agent.features.cleaning.model import CardRecord, Setup, Wiring
from node_agent.features.cleaning.probe import Probe
from node_agent.features.cleaning.state import RecordFile, card_lock
from node_agent.model.errors import AgentError
from node_agent.model.health import BY_RESET
from node_agent.model.history import Card, History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import manual
from node_agent.state.locks import OPERATION
from node_agent.state.record import State

CardChange = Callable[[Card], Card]


def card_at(agent: Agent, address: PciAddress) -> Card:
    """Return the stored record of a card, or of the card that has this VF."""
    agent.snapshot()
    state = agent.builder.stored
    assert state
    return manual.card_at(address, state.history, state.gpus)


def wiring_of(agent: Agent, card: Card) -> Wiring:
    return wiring.read(agent.sources.root, card, agent.snapshot().health.gpus)


def on_card(address: PciAddress, change: CardChange) -> Callable[[State, Host], History]:
    def on_history(state: State, _: Host) -> History:
        card = state.history.card(address)
        return state.history.with_card(change(card)) if card else state.history

    return on_history


def remember(agent: Agent, card: Card, change: Callable[[CardRecord], CardRecord]) -> None:
    RecordFile(agent.settings.state_path).update(card, agent.store.read().history, change)


class Claim:
    """One card that is locked, fenced and held by nobody."""

    def __init__(
        self, agent: Agent, snapshot: Snapshot, address: PciAddress, lock: int, result: Changes
    ) -> None:
        self.agent, self.address, self.lock, self.result = agent, address, lock, result
        self.snapshot = snapshot
        self.card = card_at(agent, address)
        self.wiring = wiring_of(agent, self.card)
        self.device = Device(agent, self.card, self.wiring)
        self.probe = Probe(agent, address, self.card.id)
        self.record = RecordFile(agent.settings.state_path).of(self.card)
        self.boot = self.snapshot.host.signals.boot
        setup = self.record.setup
        self.setup = setup if setup and setup.boot == self.boot else None
        """What is still to be restored, perhaps from a run that was cut short."""
        self.stays_fenced_for: str | None = None
        self.at_the_end: CardChange = lambda card: card
        """A change that is saved together with the end of the fence."""

    def begin(self) -> Setup:
        """Record what the card has now, unless an unfinished run has done so."""
        self.setup = self.setup or self.device.setup(self.boot)
        self.remember(lambda record: replace(record, setup=self.setup, needs_person=False))
        return self.setup

    def restore(self) -> None:
        if self.setup:
            self.device.restore(self.setup)
            self.setup = None

    def after_failure(self, error: AgentError | None) -> None:
        """Restore what can be. A card that stays half changed keeps the fence."""
        try:
            if (
                error and error.reason == Reason.DEVICE_BUSY
            ):  # Any other step would wait for the same lock.
                raise error
            self.restore()
        except AgentError as left:
            self.stays_fenced_for = f"It has not been restored after a reset. {left}"

    def remember(self, change: Callable[[CardRecord], CardRecord]) -> None:
        remember(self.agent, self.card, change)

    def end(self) -> None:
        """Save the outcome, lift the fence, and publish."""
        reason = self.stays_fenced_for

        def change(state: State, host: Host) -> History:
            history = on_card(self.address, self.at_the_end)(state, host)
            return manual.set_work(history, BY_RESET, {self.address: reason}, time.time())

        self.remember(lambda record: replace(record, setup=self.setup, needs_person=bool(reason)))
        _, published = self.agent.reconcile(change, anew=False)
        self.result.errors += published.errors


@contextlib.contextmanager
def claiming(agent: Agent, address: PciAddress, reason: str, result: Changes) -> Iterator[Claim]:
    """The caller has asked `obstacles.refuse_if_any`, so that most refusals change nothing."""
    with card_lock(agent.settings.state_path, address) as lock:
        earlier = card_at(agent, address).by_work.get(BY_RESET)

        def fence(state: State, _: Host) -> History:
            return manual.set_work(state.history, BY_RESET, {address: reason}, time.time())

        # Whatever else changes cards holds this lock throughout, and later sees the fence.
        with agent.store.exclusively(OPERATION):
            agent.scan(fence, anew=False, save=True)
        try:
            snapshot = work.take_out(agent, BY_RESET, {address: reason})
            card = card_at(agent, address)
            result.warnings += obstacles.refuse_if_any(agent, snapshot, card, is_fenced_anew=True)
            claim = Claim(agent, snapshot, address, lock, result)
        except AgentError:
            work.set_fences(agent, BY_RESET, {address: earlier.reason if earlier else None})
            raise
        try:
            yield claim
        except AgentError as error:
            claim.after_failure(error)
            claim.end()
            raise
        claim.end()
