"""Lays a board out as fixed partitions, for a scheduler that knows nothing of them."""

import re
from collections.abc import Sequence

from node_agent.features.fabric.model import Board, Strategy
from node_agent.features.fabric.policy import offer, strategies
from node_agent.model.errors import BadInput, Refused
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed, one_line


def lay_out(board: Board, sizes: str | None, named: Sequence[str]) -> list[int]:
    """Return disjoint partitions: the `named` ones, and then one for each of `sizes`.

    `sizes` has the form 4+2+1+1. Each of `named` is a partition's id, or its GPUs' addresses.
    """
    chosen: list[int] = []
    for number in dict.fromkeys(_named(board, each) for each in named):
        if other := [each for each in chosen if board.table[each] & board.table[number]]:
            cause = f"The partitions {other[0]} and {number} share a GPU"
            raise Refused("PartitionOverlap", cause, "A GPU can be in one of them only.")
        chosen.append(number)
    wanted = _sizes(board, sizes) if sizes else []
    taken = board.unplaced | board.modules_in(chosen)
    free = [number for number, modules in board.table.items() if not modules & taken]
    available = len(board.modules_in(free))
    if sum(wanted) > available or (rest := _fit(board, free, wanted)) is None:
        cause = f"{'+'.join(map(str, wanted))} does not fit into the partitions of {available} GPUs"
        raise Refused("LayoutDoesNotFit", cause, "See `node-agent fabric list`.")
    return chosen + rest


def _fit(board: Board, free: list[int], sizes: list[int]) -> list[int] | None:
    """Find a partition of each size. It backtracks, since the table need not be a tree."""
    if not sizes:
        return []
    for number in strategies.ranked(Strategy.BEST_FIT, board, free, sizes[0]):
        left = [each for each in free if not board.table[each] & board.table[number]]
        if (rest := _fit(board, left, sizes[1:])) is not None:
            return [number, *rest]
        # No layout contains this partition, in any order, so it need not be tried again.
        free = [each for each in free if each != number]
    return None


def _sizes(board: Board, text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,2}(\s*[+,]\s*[0-9]{1,2})*\s*", text):
        cause = f"--partitions {one_line(text, 80)} is not a list of sizes"
        raise BadInput("BadChoice", cause, "Write it as 4+2+1+1.")
    sizes = sorted(map(int, re.findall(r"[0-9]+", text)), reverse=True)
    if odd := [size for size in sizes if size not in board.sizes]:
        cause = f"{odd[0]} GPUs are no NVSwitch partition, and would have no NVLink"
        raise Refused("NotAPartition", cause, f"The board's sizes are {listed(board.sizes, 16)}.")
    return sizes


def _named(board: Board, text: str) -> int:
    if re.fullmatch(r"\s*[0-9]{1,9}\s*", text):
        if int(text) not in board.table:
            raise offer.no_such_partition(board, int(text))
        if unplaced := board.table[int(text)] & board.unplaced:
            cause = f"No address is known for module {min(unplaced)} of partition {int(text)}"
            raise Refused("ModuleIdsUnknown", cause, "Complete [fabric] module_map.")
        return int(text)
    try:
        gpus = set(map(PciAddress.parse_typed, text.split(",")))
    except ValueError as error:
        remedy = "Give --partition an id, or addresses with commas between them."
        raise BadInput("BadChoice", one_line(str(error)), remedy) from None
    if unknown := gpus - board.modules.keys():
        cause = f"{listed(sorted(unknown))} is not a GPU of the board"
        raise BadInput("BadChoice", cause, f"It has {listed(sorted(board.modules), 16)}.")
    if (number := board.partition_of(gpus)) is None:
        raise offer.not_a_partition(board, gpus)
    return number
