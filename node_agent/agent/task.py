"""A card that has been acquired, as the feature that changes it sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from node_agent.agent.scanner import Scanner
from node_agent.model.errors import AgentError
from node_agent.model.history import Card, CardChange
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Purpose, TaskEvent, TaskRecord, TaskStage
from node_agent.policy import tasks


class Task:
    """One card that is locked, fenced and free for a purpose.

    Call `begin` before the first step that changes anything. If the block then ends without an
    error, the fence is lifted. After an error or `fail`, it stays with the reason.
    """

    def __init__(
        self,
        cards: Sequence[PciAddress],
        purpose: Purpose,
        snapshot: Snapshot,
        lock: int,
        record: TaskRecord,
        scanner: Scanner,
        add_to_history: Callable[[PciAddress, TaskEvent], None],
    ) -> None:
        """The first of `cards` is the task's own. The others share its IOMMU group."""
        self.card = cards[0]
        self.cards = cards
        self.purpose = purpose
        self.snapshot = snapshot
        """Its holders were read after the fence was published."""
        self.lock = lock
        """The descriptor of the card's lock. A program that inherits it keeps the card busy."""
        self.is_resumed = record.has_touched_card
        """Whether an earlier task has left the card half changed. `notes` are then that one's."""
        self.notes = record.notes
        self.record = record
        self._scanner = scanner
        self._add_to_history = add_to_history
        self._has_begun = False
        self._is_intact = False
        self._is_reported = False
        self._failure: tuple[str, TaskStage] | None = None
        self._final_change: CardChange | None = None

    def begin(self, notes: Mapping[str, Any] | None = None) -> None:
        """Record that the steps begin, with the JSON from which they can be finished or undone."""
        if notes is not None:
            self.notes = notes
        purpose = self.purpose
        boot = self.snapshot.host.signals.boot
        fresh = tasks.new_record(purpose, TaskStage.CHANGING, boot, self.record.since)
        record = replace(fresh, notes=self.notes)
        if record != self.record:
            self._scanner.amend(dict.fromkeys(self.cards, self._setting(record)))
        self.record = record
        self._has_begun = True
        self._is_intact = False

    def report(self, message: str, lines: Sequence[str] = ()) -> None:
        """Add an attempt to the card's history. Without one, a plain event is added at the end."""
        self._is_reported = True
        for card in self.cards:
            self._add_to_history(card, TaskEvent(self.purpose.name, message, tuple(lines)))

    def mark_intact(self) -> None:
        """Say that the card is whole again, so that not even an error keeps the fence."""
        self._is_intact = True

    def fail(self, reason: str, to_be_recovered: bool = False) -> None:
        """Keep the fence. With `to_be_recovered`, the feature's recovery is tried again."""
        self._failure = reason, TaskStage.INTERRUPTED if to_be_recovered else TaskStage.FAILED

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def at_end(self, change: CardChange) -> None:
        """Have a change to the card's record saved in the same write that ends the task."""
        self._final_change = change

    def end(self, error: AgentError | None) -> dict[PciAddress, CardChange]:
        """Return the changes that end the task. `error` is the one that has left the block."""
        if error and self._has_begun and not self._is_intact and self._failure is None:
            self.fail(f"Its {self.purpose.name} has failed. {error}")
        if self._has_begun and not self._is_reported:
            self.report(self._summary(error))
        ending = self._setting(self._final_record())
        changes = dict.fromkeys(self.cards, ending)
        if final_change := self._final_change:
            changes[self.card] = lambda card: ending(final_change(card))
        return changes

    def _summary(self, error: AgentError | None) -> str:
        if self._failure:
            return self._failure[0]
        outcome = f"has failed. {error}" if error else "has succeeded."
        return f"Its {self.purpose.name} {outcome}"

    def _final_record(self) -> TaskRecord | None:
        if self._failure:
            return tasks.left_half_changed(self.record, *self._failure)
        if self.is_resumed and not self._has_begun:
            return self.record
        return tasks.released(self.record)

    def _setting(self, record: TaskRecord | None) -> CardChange:
        def change(card: Card) -> Card:
            return tasks.with_task(card, self.purpose.fence_source, record)

        return change
