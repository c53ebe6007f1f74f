"""Picking the best N GPUs, at the N for which that is slowest."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from pathlib import Path

from lab import meshes
from lab.bench.report import Figure, ms
from node_agent.policy.topology.picker import pick

SEEDS = 5
_ENUMERATED = 20_000
_CASES = (
    ("16 on a PCIe tree", meshes.pcie_tree, 16, 0.01),
    ("16 in an NVLink mesh", meshes.nvlink_mesh, 16, 0.01),
    ("32 on a PCIe tree", meshes.pcie_tree, 32, 0.1),
)


def measure(_: Path) -> Iterator[Figure]:
    for title, make, size, goal in _CASES:
        matrices = [make(size, random.Random(seed)) for seed in range(SEEDS)]
        worst = max(_time(scores, count) for scores in matrices for count in range(1, size + 1))
        yield Figure(
            f"pick N of {title}",
            ms(worst),
            _enumeration(matrices[0]),
            f"<= {ms(goal)}",
            worst <= goal,
        )


def _time(scores: meshes.Matrix, count: int) -> float:
    """The median of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        pick(scores, range(len(scores)), count)
        times.append(time.perf_counter() - start)
    return sorted(times)[1]


def _enumeration(scores: meshes.Matrix) -> str:
    size = len(scores)
    sets, start = math.comb(size, size // 2), time.perf_counter()
    some = itertools.islice(itertools.combinations(range(size), size // 2), _ENUMERATED)
    max(meshes.total(scores, each) for each in some)
    seconds = time.perf_counter() - start
    if sets <= _ENUMERATED:
        return f"{ms(seconds)} to enumerate {sets:,} sets"
    minutes = seconds * sets / _ENUMERATED / 60
    return f"{minutes:.0f} min for {sets:,} sets, from the first {_ENUMERATED:,}"
