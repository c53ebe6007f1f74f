"""cleaning.json, and the lock of each card."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from node_agent.documents import Document
from node_agent.features.cleaning.model import CardRecord, Record
from node_agent.features.layout.state import StoredShape, StoredVgpu
from node_agent.model.binding import Binding
from node_agent.model.errors import Refused
from node_agent.model.history import Card, History
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.state import locks
from node_agent.state.files import CorruptError, StateFile, give_to_owner_of_folder, reporting

FILE = "cleaning.json"
BUSY = Reason.CARD_BUSY

_LOCK = locks.Lock(
    "cleaning.lock", 10.0, lambda: Refused("StateLocked", f"{FILE} is locked", "Try again.")
)


class _Setup(Document):
    boot: str | None
    bindings: dict[PciAddress, Binding]
    reset_methods: list[str] | None
    shape: StoredShape | None
    vgpus: list[StoredVgpu]


class _Attempt(Document):
    time: float
    boot: str | None
    faults: list[str]
    passed: bool | None


class _Card(Document):
    rom: str | None
    setup: _Setup | None
    needs_person: bool
    attempts: list[_Attempt]


class _Record(Document):
    cards: dict[str, _Card]


class RecordFile:
    """Reads and changes cleaning.json. A corrupt one counts as empty, and is set aside."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._file = StateFile(self._folder / FILE, Record, {1: _Record})

    def read(self) -> Record:
        with reporting(self._folder), contextlib.suppress(CorruptError):
            return self._file.load() or Record()
        return Record()

    def of(self, card: Card) -> CardRecord:
        return self.read().cards.get(card.tag or "", CardRecord())

    def update(
        self, card: Card, history: History, change: Callable[[CardRecord], CardRecord]
    ) -> None:
        """Change one card's record, and drop those of cards that the host no longer has."""
        with locks.holding(self._folder, _LOCK), reporting(self._folder):
            try:
                before = self._file.load() or Record()
            except CorruptError:
                self._file.set_aside()
                before = Record()
            tags, tag = {each.tag for each in history.cards}, card.tag or ""
            cards = {key: each for key, each in before.cards.items() if key in tags}
            if (after := Record({**cards, tag: change(cards.get(tag, CardRecord()))})) != before:
                self._file.write(after)

    def warnings(self) -> tuple[str, ...]:
        return self._file.warnings("The ROMs' hashes are taken anew")


@contextlib.contextmanager
def card_lock(folder: str, address: PciAddress) -> Iterator[int]:
    """Hold the card against other resets, and yield the lock's descriptor.

    The site's command inherits that. So if the agent is killed, the card is not released while
    the command still runs.
    """
    path = Path(folder, f"{address.node_device}.lock")
    with reporting(path.parent):
        path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        give_to_owner_of_folder(path)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cause = f"{address} is already being cleaned or reset"
            raise Refused(BUSY, cause, "Wait, and see `node-agent history`.") from None
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield descriptor
