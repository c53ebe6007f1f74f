"""Seeded matrices of link scores, and the plain way to pick from them."""

import itertools
import random
from collections.abc import Sequence

from node_agent.model.topology import BOND_SCORE, PCIE_SCORES

Matrix = list[list[int]]


def pcie_tree(size: int, chance: random.Random) -> Matrix:
    """Each GPU gets a NUMA node, a root bus, a root port and a switch. What two share decides."""
    places = [[chance.randrange(2) for _ in range(4)] for _ in range(size)]
    by_depth = sorted(PCIE_SCORES.values())[1:]

    def score(one: Sequence[int], other: Sequence[int]) -> int:
        return by_depth[next((n for n in range(4) if one[n] != other[n]), 4)]

    return [[0 if one is other else score(one, other) for other in places] for one in places]


def nvlink_mesh(size: int, chance: random.Random) -> Matrix:
    scores, density = pcie_tree(size, chance), chance.choice((0.2, 0.5, 0.8))
    for one, other in itertools.combinations(range(size), 2):
        if chance.random() < density:
            scores[one][other] += BOND_SCORE * chance.randint(1, 2)
            scores[other][one] = scores[one][other]
    return scores


def total(scores: Matrix, gpus: Sequence[int]) -> int:
    return sum(scores[one][other] for one, other in itertools.combinations(gpus, 2))
