"""Chooses among the free partitions of a size. The lowest id settles a tie."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection

from node_agent.features.fabric.model import Board, Strategy
from node_agent.features.fabric.policy.offer import baseboards
from node_agent.model.topology import Topology

_Rank = Callable[[frozenset[int]], tuple[int, ...]]


def ranked(
    strategy: Strategy,
    board: Board,
    free: Collection[int],
    size: int,
    topology: Callable[[], Topology] = Topology,
) -> list[int]:
    """Return the free partitions of `size`, best first. `free` has those of every size."""
    fitting = sorted(number for number in free if len(board.table[number]) == size)
    if strategy is Strategy.BEST_FIT:
        rank = _least_lost(board, free)
    elif strategy is Strategy.TOPOLOGY_AWARE:
        rank = _closest(board, topology())
    elif strategy is Strategy.LOAD_BALANCED:
        rank = _least_loaded(board, free)
    else:
        return fitting
    return sorted(fitting, key=lambda number: rank(board.table[number]))


def _least_lost(board: Board, free: Collection[int]) -> _Rank:
    """Rank by the free partitions that a choice would break up, the largest weighing most."""
    sizes = board.sizes[::-1]

    def rank(modules: frozenset[int]) -> tuple[int, ...]:
        lost = Counter(len(board.table[each]) for each in free if board.table[each] & modules)
        return tuple(lost[size] for size in sizes)

    return rank


def _closest(board: Board, topology: Topology) -> _Rank:
    """Rank by the number of baseboards, and then by the PCIe paths between the GPUs."""
    index = {address: position for position, address in enumerate(topology.gpus)}

    def rank(modules: frozenset[int]) -> tuple[int, ...]:
        places = [index[gpu] for gpu in board.gpus(modules) if gpu in index]
        score = sum(topology.links[a][b].score for a, b in itertools.combinations(places, 2))
        return len(baseboards(modules)), -score

    return rank


def _least_loaded(board: Board, free: Collection[int]) -> _Rank:
    """Rank by the busy GPUs in the enclosing partitions, the largest weighing most."""
    idle = board.modules_in(free)
    sizes = board.sizes[::-1]

    def rank(modules: frozenset[int]) -> tuple[int, ...]:
        around = [each for each in board.table.values() if modules < each]
        return tuple(sum(len(e - idle) for e in around if len(e) == size) for size in sizes)

    return rank
