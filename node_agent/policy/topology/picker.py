"""Picks the GPUs that go best together.

All that matters is folded into one integer for each set, in this order of weight: the GPUs that
must be included, the score, the links that are left for later (the best kind first), and the
lowest addresses. That last part is a bit for each GPU, so the best value also encodes its set.

GPUs fall into groups between which all links are alike, as the branches of a PCIe tree do. Each
group is solved alone and the results are combined, so only a mesh is ever enumerated.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import add

LARGEST_MESH = 22

Scores = Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Pick:
    """The chosen GPUs, as indexes into the score matrix, and the sum of their links' scores."""

    gpus: tuple[int, ...]
    score: int
    proven: bool
    """Whether no set is better. It is False only for a mesh too large to enumerate."""


def pick(scores: Scores, free: Collection[int], count: int, required: Collection[int] = ()) -> Pick:
    """Return the best set of `count` free GPUs that includes the required ones.

    `required` must be a subset of `free`, and `count` must lie between their sizes.
    """
    order = sorted(free)
    solver = _Solver(
        [[scores[a][b] for b in order] for a in order], [g in required for g in order], count
    )
    value = solver.best(list(range(len(order))))[count]
    chosen = tuple(gpu for index, gpu in enumerate(order) if value >> (len(order) - 1 - index) & 1)
    return Pick(
        chosen, sum(scores[a][b] for a, b in itertools.combinations(chosen, 2)), solver.proven
    )


class _Solver:
    def __init__(self, scores: Scores, required: Sequence[bool], count: int) -> None:
        self.proven = True
        self._count = count
        size, pairs = len(scores), list(itertools.combinations(range(len(scores)), 2))
        # One link of a kind outweighs all the links of the lesser kinds together.
        worth, total = {}, 0
        kinds = sorted(scores[a][b] for a, b in pairs)
        for kind, alike in itertools.groupby(kinds):
            worth[kind] = total + 1
            total += worth[kind] * len(list(alike))
        self._pair = [[0] * size for _ in scores]
        lost = [0] * size
        for a, b in pairs:
            left = worth[scores[a][b]]
            # A link within the set is lost once, though it is counted at both its ends.
            self._pair[a][b] = self._pair[b][a] = (scores[a][b] * (total + 1) + left) << size
            lost[a], lost[b] = lost[a] + left, lost[b] + left
        bonus = (sum(kinds) + 2) * (total + 1)  # A required GPU outweighs every score and link.
        self._single = [
            (((bonus if required[gpu] else 0) - lost[gpu]) << size) + (1 << (size - 1 - gpu))
            for gpu in range(size)
        ]

    def best(self, group: list[int]) -> list[int]:
        """Return the value of the group's best set of each size, from 0 up to the count."""
        if len(group) <= 1:
            return [0, *(self._single[gpu] for gpu in group)]
        weakest = min(self._pair[a][b] for a, b in itertools.combinations(group, 2))
        parts = self._split(group, weakest)
        if len(parts) == 1:
            return self._enumerate(group) if len(group) <= LARGEST_MESH else self._grow(group)
        values = [0]
        for theirs in map(self.best, parts):
            values = [
                max(
                    values[n] + theirs[size - n] + weakest * n * (size - n)
                    for n in range(max(0, size - len(theirs) + 1), min(size, len(values) - 1) + 1)
                )
                for size in range(min(self._count, len(values) + len(theirs) - 2) + 1)
            ]
        return values

    def _split(self, group: list[int], weakest: int) -> list[list[int]]:
        parts, rest = [], set(group)
        while rest:
            part = [rest.pop()]
            for gpu in part:
                closer = {other for other in rest if self._pair[gpu][other] > weakest}
                rest -= closer
                part += closer
            parts.append(part)
        return parts

    def _enumerate(self, group: list[int]) -> list[int]:
        """Try every set, joining each subset of the first half with all of the second at once."""
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        by_size = sorted(range(1 << len(second)), key=int.bit_count)
        ends = list(itertools.accumulate(math.comb(len(second), n) for n in range(len(second) + 1)))
        inner = self._values(second)
        towards = {gpu: _sums([self._pair[gpu][other] for other in second]) for gpu in first}
        towards = {gpu: [sums[mask] for mask in by_size] for gpu, sums in towards.items()}
        found: list[list[int]] = [[] for _ in range(min(len(group), self._count) + 1)]
        # The GPUs outside this group cannot make up for a smaller set.
        least = self._count - (len(self._single) - len(group))

        def visit(chosen: list[int], value: int, joined: list[int], start: int) -> None:
            for size, (low, high) in enumerate(itertools.pairwise((0, *ends)), len(chosen)):
                if least <= size < len(found):
                    found[size].append(value + max(joined[low:high]))
            room = len(found) - 2 - len(chosen)
            for index in range(start, len(first)) if room >= 0 else ():
                gpu, wanted = first[index], ends[min(room, len(second))]
                more = self._single[gpu] + sum(self._pair[gpu][other] for other in chosen)
                visit(
                    [*chosen, gpu],
                    value + more,
                    list(map(add, joined[:wanted], towards[gpu])),
                    index + 1,
                )

        visit([], 0, [inner[mask] for mask in by_size], 0)
        return [max(values, default=0) for values in found]

    def _values(self, group: list[int]) -> list[int]:
        """Return the value of each subset, indexed by its bit mask."""
        values = [0]
        for index, gpu in enumerate(group):
            links = _sums([self._pair[gpu][other] for other in group[:index]])
            values += [v + self._single[gpu] + link for v, link in zip(values, links, strict=True)]
        return values

    def _grow(self, group: list[int]) -> list[int]:
        """Search greedily: start from each GPU, and always add the one that gains most."""
        self.proven = False
        runs = []
        for gpu in group:
            gains, values = {each: self._single[each] for each in group}, [0]
            while gains and len(values) <= self._count:
                values.append(values[-1] + gains.pop(gpu))
                gains = {each: gain + self._pair[gpu][each] for each, gain in gains.items()}
                gpu = max(gains, key=gains.__getitem__, default=gpu)
            runs.append(values)
        return list(map(max, zip(*runs, strict=True)))


def _sums(numbers: Sequence[int]) -> list[int]:
    """Return the sum of each subset, indexed by its bit mask."""
    sums = [0]
    for number in numbers:
        sums += [each + number for each in sums]
    return sums
