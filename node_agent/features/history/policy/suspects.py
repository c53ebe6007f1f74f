"""Tells a bad card from a bad slot, by where the breakdowns have happened and to which cards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from node_agent.features.history.model import Event, Identity, SlotLog
from node_agent.model.pci import PciAddress

CARD, SLOT, UNDECIDED = "card", "slot", "undecided"


@dataclass(frozen=True, slots=True)
class Suspect:
    """What the breakdowns of a card and of its slot point to."""

    address: PciAddress
    part: str
    message: str


def is_of_card(event: Event, card: Identity, logs: Mapping[str, SlotLog]) -> bool:
    """The GPUs of one board can share a serial number, which then identifies none of them."""
    present = (log.standing.card.serial for log in logs.values() if log.standing)
    is_shared = sum(serial == card.serial for serial in present) > 1
    return event.card.tag == card.tag if is_shared else event.card.is_same(card)


def of_slot(slot: str, logs: Mapping[str, SlotLog]) -> Suspect | None:
    """Judge the card that is in this slot now. None if neither has broken down."""
    if (now := logs[slot].standing) is None:
        return None
    here = [each for each in logs[slot].events if each.is_breakdown]
    slots = [
        name
        for name, log in logs.items()
        if any(each.is_breakdown and is_of_card(each, now.card, logs) for each in log.events)
    ]
    if (cards := _count_cards(each.card for each in here)) > 1:
        also = f" This card has also broken down in {len(slots) - 1} more." * (len(slots) > 1)
        message = f"{cards} different cards have broken down in this slot, so suspect the slot."
        return Suspect(now.address, SLOT, f"{message} Check its riser, power and cooling.{also}")
    if len(slots) > 1:
        message = f"This card has broken down in {len(slots)} slots, so replace the card."
        return Suspect(now.address, CARD, message)
    if slots == [slot]:
        message = "Only this card has broken down here, and only here. Another slot would tell."
        return Suspect(now.address, UNDECIDED, message)
    if slots:
        message = "This card has broken down in another slot, and not yet in this one."
        return Suspect(now.address, UNDECIDED, message)
    message = "An earlier card has broken down in this slot, and the present one has not."
    return Suspect(now.address, UNDECIDED, message) if here else None


def _count_cards(cards: Iterable[Identity]) -> int:
    distinct: list[Identity] = []
    for card in cards:
        if not any(map(card.is_same, distinct)):
            distinct.append(card)
    return len(distinct)
