"""layout.json, which remembers what each card had, and which changes have begun."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from node_agent.documents import Document
from node_agent.features.layout.model import CardRecord, Record
from node_agent.model.pci import PciAddress, PciId
from node_agent.state.files import CorruptError, StateFile, reporting

FILE = "layout.json"


class StoredShape(Document):
    """The stored form of a Shape."""

    passthrough: bool
    vfs: int | None
    mig: dict[str, int] | None
    mig_off: bool
    vgpus: dict[str, int | None] | None


class StoredVgpu(Document):
    """The stored form of a Vgpu."""

    function: PciAddress
    type: str | None
    uuid: str | None


class _Kind(Document):
    id: str
    label: str
    limit: int | None
    memory_mib: int | None
    profile_id: int | None
    per_instance: int | None


class _Profile(Document):
    id: int
    name: str
    starts: list[int]
    size: int
    limit: int


class _Card(Document):
    id: PciId
    shape: StoredShape | None
    vgpus: list[StoredVgpu]
    touched: bool
    vfs_before: int
    failure: str | None
    changed_at: float | None
    kinds: list[_Kind]
    knows_all_kinds: bool
    profiles: list[_Profile]


class _Record(Document):
    label: str | None
    cards: dict[PciAddress, _Card]


class RecordFile:
    """Reads the record at any time. It may be written only under the operation's lock."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._file = StateFile(self._folder / FILE, Record, {1: _Record})
        self._writing = threading.Lock()

    def read(self) -> Record:
        with reporting(self._folder), contextlib.suppress(CorruptError):
            return self._file.load() or Record()
        return Record()

    def update(self, change: Callable[[Record], Record]) -> Record:
        with self._writing, reporting(self._folder):
            try:
                before = self._file.load() or Record()
            except CorruptError:
                self._file.set_aside()
                before = Record()
            if (after := change(before)) != before:
                self._file.write(after)
            return after

    def set_cards(self, cards: dict[PciAddress, CardRecord]) -> Record:
        return self.update(lambda record: replace(record, cards={**record.cards, **cards}))

    def warnings(self) -> tuple[str, ...]:
        return self._file.warnings("What the guests had is now known only from libvirt and Nova")
