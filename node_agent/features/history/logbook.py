"""The folder history/ in the state directory, with one file for each slot."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from node_agent.documents import Document
from node_agent.features.history.model import Identity, SlotLog, Standing
from node_agent.features.history.policy import events
from node_agent.model.history import Card, History
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy import holders
from node_agent.state.files import CorruptError, reporting
from node_agent.state.record_file import RecordFile

FOLDER = "history"


class _Event(Document):
    time: float
    address: PciAddress
    card: Identity
    kind: str
    message: str
    lines: list[str]
    is_breakdown: bool


class _Standing(Document):
    address: PciAddress
    card: Identity
    faults: dict[str, str]
    fences: dict[str, str]
    holders: dict[str, str]


class _SlotLog(Document):
    standing: _Standing | None
    events: list[_Event]


class Logbook:
    """Reads and writes the slots' files. A scan that changes nothing touches none of them."""

    def __init__(self, state_path: str) -> None:
        self._folder = Path(state_path, FOLDER)
        self._known: dict[str, Standing | None] | None = None

    def read(self) -> tuple[dict[str, SlotLog], list[str]]:
        """Return each slot's log, and warnings."""
        logs, warnings = {}, []
        with reporting(self._folder.parent):
            for slot in self._slots():
                file = self._record(slot).file
                try:
                    logs[slot] = file.load() or SlotLog()
                except CorruptError:
                    warnings.append(f"{file.path} is corrupt, so its events are left out.")
                warnings += file.warnings("Its events are left out")
        return logs, warnings

    def stamp(self) -> object:
        """Return a value that changes whenever a file does, whichever process writes it."""
        with reporting(self._folder.parent), contextlib.suppress(FileNotFoundError):
            found = [(self._folder / f"{slot}.json").stat() for slot in self._slots()]
            return [(each.st_ino, each.st_mtime_ns, each.st_size) for each in found]
        return object()

    def follow(self, snapshot: Snapshot, history: History) -> bool:
        """Record how each card differs from what its slot's file says. Return whether any does."""
        if self._known is None:
            self._known = self._standings()
        before = dict(self._known)
        allocated = holders.allocations(snapshot, snapshot.placement).holdings
        holdings, now = (*snapshot.usage.holdings, *allocated), time.time()

        def advance(card: Card) -> Callable[[SlotLog], SlotLog]:
            return lambda log: events.advanced(
                log, card, events.standing(card, holdings, snapshot, log.standing), snapshot, now
            )

        cards = {events.slot_of(card): card for card in history.cards}
        for slot in [each for each, known in self._known.items() if known and each not in cards]:
            self._known[slot] = self.update(slot, lambda log: events.emptied(log, now)).standing
        for slot, card in cards.items():
            known = self._known.get(slot)
            if events.standing(card, holdings, snapshot, known) != known:
                self._known[slot] = self.update(slot, advance(card)).standing
        return self._known != before

    def update(self, slot: str, change: Callable[[SlotLog], SlotLog]) -> SlotLog:
        return self._record(slot).update(change)

    def _standings(self) -> dict[str, Standing | None]:
        found = {}
        with reporting(self._folder.parent):
            for slot in self._slots():
                with contextlib.suppress(CorruptError):
                    found[slot] = (self._record(slot).file.load() or SlotLog()).standing
        return found

    def _slots(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(each.stem for each in self._folder.iterdir() if each.suffix == ".json")
        return []

    def _record(self, slot: str) -> RecordFile[SlotLog]:
        """Version 1 had a fixed list of kinds, so its reader would refuse the newer ones."""
        formats = {1: _SlotLog, 2: _SlotLog}
        return RecordFile(str(self._folder.parent), f"{FOLDER}/{slot}.json", SlotLog, formats)
