"""The fabric's two files. The board is apart, since it is needed to rebuild a lost ledger."""

import contextlib
from pathlib import Path
from typing import Any, TypeVar

from node_agent.model.fabric import (
    DURATION_BUCKETS,
    Board,
    Claim,
    Holder,
    Ledger,
    PartitionState,
)
from node_agent.model.pci import PciAddress, PciId
from node_agent.state.fields import NOTHING, counts, optional, typed
from node_agent.state.files import CorruptError, StateFile, reporting

T = TypeVar("T")

FORMAT_VERSION = 1
LEDGER_FILE, BOARD_FILE = "fabric.json", "fabric-board.json"


class FabricFiles:
    def __init__(self, folder: str, writes: bool = False) -> None:
        """One that writes is used only in the fabric's turn."""
        self._folder = Path(folder)
        self._writes = writes
        self._ledger = StateFile(self._folder / LEDGER_FILE, FORMAT_VERSION, _decode_ledger)
        self._board = StateFile(self._folder / BOARD_FILE, FORMAT_VERSION, _decode_board)

    def ledger(self) -> Ledger:
        return self._load(self._ledger) or Ledger()

    def board(self) -> Board | None:
        return self._load(self._board)

    def save_ledger(self, ledger: Ledger) -> None:
        self._save(self._ledger, _encode_ledger(ledger))

    def save_board(self, board: Board) -> None:
        self._save(self._board, _encode_board(board))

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

    def _save(self, file: StateFile[Any], fields: dict[str, Any]) -> None:
        if self._writes:
            with reporting(self._folder):
                file.write({"version": FORMAT_VERSION, **fields})


def _encode_ledger(ledger: Ledger) -> dict[str, Any]:
    return {
        "boot": ledger.boot,
        "listed": ledger.listed,
        "claims": {
            str(number): {
                "state": claim.state.value,
                "modules": sorted(claim.modules),
                "since": claim.since,
                "holder": optional(
                    claim.holder,
                    lambda h: {"kind": h.kind, "id": h.id, "name": h.name, "kubelet": h.kubelet},
                ),
                "own": claim.own,
                "closing": claim.closing,
                "failures": claim.failures,
                "problem": claim.problem,
                "leftBy": claim.left_by,
            }
            for number, claim in ledger.claims.items()
        },
        "unserved": sorted(ledger.unserved),
        "operations": ledger.operations,
        "durations": {str(size): each for size, each in ledger.durations.items()},
    }


def _decode_ledger(document: Any) -> Ledger:
    operations = counts(document["operations"])
    durations = {
        int(size): [typed(each, int, float) for each in typed(values, list)]
        for size, values in typed(document["durations"], dict).items()
    }
    if any(len(key.split()) != 3 for key in operations) or any(
        len(each) != len(DURATION_BUCKETS) + 1 for each in durations.values()
    ):
        raise ValueError("its counts are malformed")
    return Ledger(
        boot=typed(document["boot"], str, NOTHING),
        listed=typed(document["listed"], bool),
        claims={
            int(number): Claim(
                PartitionState(claim["state"]),
                _numbers(claim["modules"]),
                typed(claim["since"], float, int),
                holder=optional(claim["holder"], _decode_holder),
                own=typed(claim["own"], bool, NOTHING),
                closing=typed(claim["closing"], bool),
                failures=typed(claim["failures"], int),
                problem=typed(claim["problem"], str, NOTHING),
                left_by=typed(claim["leftBy"], str, NOTHING),
            )
            for number, claim in typed(document["claims"], dict).items()
        },
        unserved=_numbers(document["unserved"]),
        operations=operations,
        durations=durations,
    )


def _decode_holder(holder: Any) -> Holder:
    kind, identity, name = (typed(holder[each], str) for each in ("kind", "id", "name"))
    return Holder(kind, identity, name, typed(holder["kubelet"], str, NOTHING))


def _encode_board(board: Board) -> dict[str, Any]:
    return {
        "table": {str(number): sorted(modules) for number, modules in board.table.items()},
        "modules": {str(address): module for address, module in board.modules.items()},
        "model": optional(board.model, str),
    }


def _decode_board(document: Any) -> Board:
    table = {int(n): _numbers(modules) for n, modules in typed(document["table"], dict).items()}
    return Board(
        dict(sorted(table.items())),
        {PciAddress.parse(address): n for address, n in counts(document["modules"]).items()},
        optional(typed(document["model"], str, NOTHING), PciId.parse),
    )


def _numbers(values: Any) -> frozenset[int]:
    return frozenset(typed(value, int) for value in typed(values, list))
