"""The stored forms: what is remembered of each card, and the notes of a reset under way."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from node_agent.documents import Document, convert, to_json
from node_agent.features.cleaning.model import CardRecord, Setup
from node_agent.model.binding import Binding
from node_agent.model.history import Card, CardChange
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json

_NAME = "cleaning"


class _Setup(Document):
    bindings: dict[PciAddress, Binding]
    reset_methods: list[str] | None


class _Attempt(Document):
    time: float
    boot: str | None
    faults: list[str]
    passed: bool | None


class _Card(Document):
    rom: str | None = None
    settings: dict[str, str] = msgspec.field(default_factory=dict)
    reshaped_at: float | None = None
    locked_down_in: str | None = None
    attempts: tuple[_Attempt, ...] = ()


def record_of(card: Card) -> CardRecord:
    """Return what is remembered of the card. A record that makes no sense counts as empty."""
    try:
        return convert(convert(card.records.get(_NAME, {}), _Card), CardRecord)
    except msgspec.ValidationError:
        return CardRecord()


def changing_record(change: Callable[[CardRecord], CardRecord]) -> CardChange:
    def change_card(card: Card) -> Card:
        stored = to_json(convert(change(record_of(card)), _Card))
        return replace(card, records={**card.records, _NAME: stored})

    return change_card


def notes_of(setup: Setup) -> Json:
    return dict(to_json(convert(setup, _Setup)))


def setup_in(notes: Mapping[str, Any]) -> Setup | None:
    """Return the setup that a task is to restore, or None if it has changed nothing."""
    return convert(convert(notes, _Setup), Setup) if notes else None
