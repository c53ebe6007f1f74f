"""The fabric's two state files. The board has its own, since it serves to rebuild a lost ledger."""

import contextlib
from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta

from node_agent.documents import Document
from node_agent.features.fabric.model import (
    DURATION_BUCKETS,
    Board,
    Ledger,
    PartitionHolder,
    PartitionState,
)
from node_agent.model.pci import PciAddress, PciId
from node_agent.state.files import CorruptError, StateFile, reporting

T = TypeVar("T")

LEDGER_FILE, BOARD_FILE = "fabric.json", "fabric-board.json"


_COUNTS = len(DURATION_BUCKETS) + 1


class _Claim(Document):
    state: PartitionState
    modules: set[int]
    since: float
    holder: PartitionHolder | None
    own: bool | None
    closing: bool
    failures: int
    problem: str | None
    left_by: str | None


class _Ledger(Document):
    boot: str | None
    listed: bool
    claims: dict[int, _Claim]
    unserved: set[int]
    operations: dict[Annotated[str, Meta(pattern=r"^\S+ \S+ \S+$")], int]
    durations: dict[int, Annotated[list[float], Meta(min_length=_COUNTS, max_length=_COUNTS)]]


class _Board(Document):
    table: dict[int, set[int]]
    modules: dict[PciAddress, int]
    model: PciId | None

    def __post_init__(self) -> None:
        self.table = dict(sorted(self.table.items()))  # JSON's keys may be sorted as text.


class FabricFiles:
    """Reads and writes the stored ledger and board."""

    def __init__(self, folder: str, writes: bool = False) -> None:
        """With `writes`, it may be used only under the fabric's lock."""
        self._folder = Path(folder)
        self._writes = writes
        self._ledger = StateFile(self._folder / LEDGER_FILE, Ledger, {1: _Ledger})
        self._board = StateFile(self._folder / BOARD_FILE, Board, {1: _Board})

    def ledger(self) -> Ledger:
        return self._load(self._ledger) or Ledger()

    def board(self) -> Board | None:
        return self._load(self._board)

    def save_ledger(self, ledger: Ledger) -> None:
        self._save(self._ledger, ledger)

    def save_board(self, board: Board) -> None:
        self._save(self._board, board)

    def warnings(self) -> tuple[str, ...]:
        consequence = "It is rebuilt from Fabric Manager, the module ids and the guests"
        return self._ledger.warnings(consequence) + self._board.warnings(consequence)

    def _load(self, file: StateFile[T]) -> T | None:
        with reporting(self._folder):
            with contextlib.suppress(CorruptError):
                return file.load()
            if self._writes:
                file.set_aside()
        return None

    def _save(self, file: StateFile[T], value: T) -> None:
        if self._writes:
            with reporting(self._folder):
                file.write(value)
