"""Reads the work that was under way when a state of format 2 or 3 was written.

Those formats had only a fence for it, and kept the rest in layout.json and cleaning.json.
"""

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from node_agent import files
from node_agent.documents import Document
from node_agent.model.history import Card
from node_agent.model.task import Impact, TaskRecord, TaskStage
from node_agent.model.use import Stage
from node_agent.state.files import MAX_BYTES, older_copy

D = TypeVar("D", bound=Document)

_FOR_A_PERSON = re.compile(r"\b(ids|config_space|rom): ")


class _LayoutCard(Document):
    touched: bool
    vfs_before: int
    failure: str | None


class _Layouts(Document):
    cards: dict[str, _LayoutCard]


class _CleaningCard(Document):
    rom: str | None
    setup: dict[str, Any] | None
    needs_person: bool
    attempts: list[Any]


class _Cleanings(Document):
    cards: dict[str, _CleaningCard]


class OlderFiles:
    """The features' files of version 1 in a state directory. A capture has none."""

    def __init__(self, folder: Path | None) -> None:
        layouts = _read(folder, "layout.json", _Layouts)
        cleanings = _read(folder, "cleaning.json", _Cleanings)
        self._layouts = layouts.cards if layouts else {}
        self._cleanings = cleanings.cards if cleanings else {}

    def merged_into(self, card: Card, boot: str | None) -> Card:
        """Return the card with its tasks, and with what cleaning.json remembered of it."""
        return self._with_reset(self._with_layout(card), boot)

    def _with_layout(self, card: Card) -> Card:
        fence = card.fences.get("layout")
        found = self._layouts.get(str(card.address))
        if not (fence and found and found.touched):
            return card  # It has no fence, or only waits for its holders.
        stage = TaskStage.FAILED if found.failure else TaskStage.CHANGING
        reason = found.failure or fence.reason
        notes = {"vfsBefore": found.vfs_before}
        task = TaskRecord("layout", Impact.RESHAPE, stage, reason, fence.since, None, notes)
        return _with_task(card, "layout", task)

    def _with_reset(self, card: Card, boot: str | None) -> Card:
        found = self._cleanings.get(card.tag or "")
        if found:
            card = replace(
                card, records={"cleaning": {"rom": found.rom, "attempts": found.attempts}}
            )
        if (fence := card.fences.get("reset")) is None:
            return card
        setup = found.setup if found and found.setup and found.setup.get("boot") == boot else None
        stage = TaskStage.CHANGING if setup else TaskStage.FENCED
        if found and found.needs_person:
            stage = TaskStage.FAILED
        name = "cleaning" if fence.reason == "It is being cleaned" else "reset"
        task = TaskRecord(name, Impact.RESET, stage, fence.reason, fence.since, boot, setup or {})
        return _with_task(card, "reset", task)


def with_current_use(card: Card) -> Card:
    """Return the card with its record of use as it is meant now.

    Those formats also called a card clean that was only idle when cleaning was switched on. They
    say which checks a cleaning has failed only in its note.
    """
    use = card.use
    if use and use.stage is Stage.CLEAN and not use.is_vouched_for:
        return replace(card, use=replace(use, stage=Stage.UNKNOWN))
    if use and use.stage is Stage.FAILED and not _FOR_A_PERSON.search(use.note or ""):
        return replace(card, use=replace(use, failures=1, retry_at=use.since))
    return card


def with_interrupted_test(card: Card) -> Card:
    """Return the card with the task that has left a test mdev on it."""
    reason = "Its onboarding test was cut short"
    task = TaskRecord("onboarding", Impact.TEST, TaskStage.INTERRUPTED, reason, 0, None)
    return replace(card, tasks={**card.tasks, "onboarding": task})


def _with_task(card: Card, source: str, task: TaskRecord) -> Card:
    """Return the card with a task in place of the fence of the same source."""
    return replace(card.with_fence(source, None), tasks={**card.tasks, source: task})


def _read(folder: Path | None, name: str, kind: type[D]) -> D | None:
    """Read the file, or else the copy that was kept when it was rewritten in a newer format."""
    for path in (folder / name, older_copy(folder / name, 1)) if folder else ():
        with contextlib.suppress(FileNotFoundError, files.TooLargeError, msgspec.DecodeError):
            return msgspec.json.decode(files.read_bytes(path, MAX_BYTES), type=kind)
    return None
