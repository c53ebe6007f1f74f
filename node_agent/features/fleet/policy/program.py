"""Integer programs for what first fit leaves open. `solver.py` solves them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from node_agent.features.fleet.policy.capacity import Amounts, Capacity
from node_agent.features.fleet.policy.groups import Assignment, Attempt, Group

Terms = list[tuple[int, float]]
"""A sum of variables, as (variable, factor) pairs."""

MOST_VARIABLES = 30_000


@dataclass(slots=True)
class Program:
    """Whole numbers from 0 to their bounds are to meet every row, at the least cost."""

    bounds: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    rows: list[tuple[Terms, float | None, float]] = field(default_factory=list)
    """Each sum with its least value, if it has one, and its greatest."""

    def variable(self, bound: float, cost: float = 0) -> int:
        self.bounds.append(bound)
        self.costs.append(cost)
        return len(self.bounds) - 1

    def at_most(self, terms: Iterable[tuple[int, float]], limit: float) -> None:
        self.rows.append((list(terms), None, limit))

    def exactly(self, terms: Iterable[tuple[int, float]], value: float) -> None:
        self.rows.append((list(terms), value, value))

    def fit(self, capacity: Capacity, load: Sequence[tuple[int, Amounts]]) -> None:
        """Require that a host can carry each variable's number of its demand."""
        rows = [
            [(variable, demand[index]) for variable, demand in load if demand[index]]
            for index in range(len(capacity.free))
        ]
        for card, alike in Counter(capacity.flexible).items():
            taking = [self.variable(alike) for _ in card]
            self.at_most(((each, 1) for each in taking), alike)
            for cards, (limits, total) in zip(taking, card, strict=True):
                made = [self.variable(most * alike) for _, most in limits]
                self.at_most([*((each, 1) for each in made), (cards, -total)], 0)
                for variable, (index, most) in zip(made, limits, strict=True):
                    self.at_most([(variable, 1), (cards, -most)], 0)
                    rows[index].append((variable, -1))
        for terms, free in zip(rows, capacity.free, strict=True):
            if terms and free != math.inf:
                self.at_most(terms, free)


@dataclass(frozen=True, slots=True)
class Solution:
    """The best values that a solver has found, if any."""

    values: list[int] | None = None
    proven: bool = False
    """Whether it is certain that there are no better values, or none at all."""


Solve = Callable[[Program], Solution]


def assign(groups: Sequence[Group], capacities: Sequence[Capacity], solve: Solve) -> Attempt:
    """Place every guest of the groups, with as many live moves as possible, or place none."""
    program = Program()
    placed: dict[tuple[Group, int], int] = {}
    loads: dict[int, list[tuple[int, Amounts]]] = {}
    for group in groups:
        for host in group.hosts:
            most = capacities[host].copies(group.demand, group.size)
            cost = bool(group.live) and host in group.cold
            placed[group, host] = variable = program.variable(most, int(cost))
            loads.setdefault(host, []).append((variable, group.demand))
        program.exactly(((placed[group, host], 1) for host in group.hosts), group.size)
    for host, load in loads.items():
        program.fit(capacities[host], load)
    found = solve(program) if len(program.bounds) <= MOST_VARIABLES else Solution()
    assignment: Assignment = {group: [] for group in groups}
    if found.values is not None:
        for (group, host), variable in placed.items():
            assignment[group] += [host] * found.values[variable]
    return Attempt(assignment, found.proven)
