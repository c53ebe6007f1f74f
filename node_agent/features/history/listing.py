"""`history`: the events of one card and its slot, or of the whole host."""

import heapq
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.fencing import ADDRESS_PATTERN
from node_agent.agent.routes import Arguments, route
from node_agent.documents import Document
from node_agent.features.history.logbook import Logbook
from node_agent.features.history.model import Event, SlotLog
from node_agent.features.history.policy import events, suspects
from node_agent.model.pci import PciAddress
from node_agent.model.text import timestamp
from node_agent.policy import tasks
from node_agent.policy.health import manual
from node_agent.state import locks
from node_agent.status import SuspectStatus


class HistoryArguments(Arguments):
    """Whose history is wanted."""

    address: Annotated[
        str,
        Meta(
            description="A card's PCI address. By default, all cards.",
            extra_json_schema={"pattern": f"^$|{ADDRESS_PATTERN}"},
        ),
    ] = ""


class EventStatus(Document):
    """One event. `card` is a name that tells this physical card from others in the same slot."""

    time: str
    pci_address: str
    kind: str
    message: str
    slot: str
    card: str
    model: str
    serial: str | None
    lines: list[str]


class Events(Document):
    """The events, the oldest first, and what they point to."""

    events: list[EventStatus]
    suspects: list[SuspectStatus]
    warnings: list[str]


@route("GET", "/v1/history")
def history(agent: Agent, arguments: HistoryArguments) -> Events:
    """List what has happened to each card and slot."""
    is_foreign = agent.scanner.has_foreign_state()
    logs, warnings = ({}, []) if is_foreign else Logbook(agent.settings.state_path).read()
    # A slot's events stay in the order in which they happened, even if the clock has stepped back.
    by_slot = [[(slot, event) for event in log.events] for slot, log in logs.items()]
    found = list(heapq.merge(*by_slot, _not_yet_recorded(agent), key=lambda each: each[1].time))
    slots = list(logs)
    if arguments.address:
        address = _card_address(agent, manual.parse_address(arguments.address), found)
        slots = [s for s, log in logs.items() if log.standing and log.standing.address == address]
        found = [each for each in found if _is_wanted(*each, address, slots, logs)]
    judged = filter(None, (suspects.of_slot(slot, logs) for slot in slots))
    return Events(
        [_status(*each) for each in found],
        [SuspectStatus(str(each.address), each.part, each.message) for each in judged],
        warnings,
    )


def _not_yet_recorded(agent: Agent) -> Iterator[tuple[str, Event]]:
    """Yield the attempts that a crash has cut short, and that no recovery has come to yet."""
    for card in agent.store.read().history.cards:
        if card.tasks and not locks.is_card_locked(agent.settings.state_path, card.address):
            for task in card.tasks.values():
                for event in tasks.cut_short([task]):
                    yield events.slot_of(card), events.of_task(card, event, task.since)


def _card_address(agent: Agent, address: PciAddress, found: list[tuple[str, Event]]) -> PciAddress:
    """Accept a card's address, present or past, or one of its VFs'."""
    if any(event.address == address for _, event in found):
        return address
    if card := agent.snapshot().card_of(address):
        return card.address
    raise manual.no_such_gpu(address, agent.snapshot().health.gpus)


def _is_wanted(
    slot: str, event: Event, address: PciAddress, slots: list[str], logs: dict[str, SlotLog]
) -> bool:
    if not slots:
        return event.address == address
    cards = (standing.card for each in slots if (standing := logs[each].standing))
    return slot in slots or any(suspects.is_of_card(event, card, logs) for card in cards)


def _status(slot: str, event: Event) -> EventStatus:
    card = event.card
    return EventStatus(
        *(timestamp(event.time), str(event.address), event.kind, event.message, slot),
        *(card.tag, card.model, card.serial, list(event.lines)),
    )
