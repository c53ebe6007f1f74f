"""Places guests that compete for the same hosts, with as many live moves as possible.

It is a depth-first branch and bound. Identical guests are placed in one order only, and only one of
several identical hosts is tried, so a usual fleet leaves few branches.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from node_agent.features.fleet.policy import cards
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts, Capacity

_MAX_MEMO_ENTRIES = 50_000


@dataclass(frozen=True, eq=False, slots=True)
class Group:
    """A number of identical guests, and the indexes of the hosts that could take one of them."""

    demand: Amounts
    size: int
    live: tuple[int, ...]
    cold: tuple[int, ...]

    @property
    def hosts(self) -> tuple[int, ...]:
        return self.live + self.cold


Assignment = dict[Group, list[int]]
"""For each group, the host of each of its guests that has been placed."""


@dataclass(frozen=True, slots=True)
class SearchResult:
    """The best assignment that a search has found, if any."""

    assignment: Assignment | None
    exhaustive: bool
    """Whether it is certain that there is no better plan, or none at all."""


@dataclass(slots=True)
class Budget:
    """The work that is left. It counts steps, not seconds, so a fleet always gets one answer."""

    steps: int


class Search:
    """One search for the assignment of some groups that has the most live moves."""

    def __init__(
        self, groups: Sequence[Group], capacities: Sequence[Capacity], budget: Budget
    ) -> None:
        self._groups = hardest_first(groups)
        self._capacities = {host: capacities[host] for g in groups for host in g.hosts}
        self._has_flexible_cards = any(capacity.flexible for capacity in self._capacities.values())
        self._budget = budget
        self._guests = [group for group in self._groups for _ in range(group.size)]
        roles: dict[int, list[tuple[int, bool]]] = {host: [] for host in self._capacities}
        for index, group in enumerate(self._groups):
            for host in group.hosts:
                roles[host].append((index, host in group.live))
        numbers: dict[object, int] = {}
        self._roles = {
            host: numbers.setdefault(tuple(r), len(numbers)) for host, r in roles.items()
        }
        self._path: list[tuple[int, int]] = []
        """For each guest that is placed, its host and that host's position among its candidates."""
        self._live = 0
        self._best: tuple[int, Assignment] | None = None
        self._tried: dict[object, int] = {}

    def run(self) -> SearchResult:
        most = self._most_live(0)
        stack = [] if most is None else [self._options(0)]
        while stack:
            if self._budget.steps <= 0:
                return SearchResult(self._best[1] if self._best else None, exhaustive=False)
            if not next(stack[-1], False):
                stack.pop()
            elif len(self._path) == len(self._guests):
                if self._best is None or self._live > self._best[0]:
                    self._best = self._live, self._assignment()
                if self._live == most:
                    break
            elif self._is_promising(len(self._path)):
                stack.append(self._options(len(self._path)))
        return SearchResult(self._best[1] if self._best else None, exhaustive=True)

    def _options(self, depth: int) -> Iterator[bool]:
        """Yield once for each host of the guest at this depth, with the guest placed there."""
        group = self._guests[depth]
        first = self._path[-1][1] if depth and self._guests[depth - 1] is group else 0
        candidates, seen = group.hosts, set()
        for position in range(first, len(candidates)):
            host = candidates[position]
            before = self._capacities[host]
            self._budget.steps -= 1
            if (self._roles[host], before) in seen:
                continue
            seen.add((self._roles[host], before))
            if after := before.take(group.demand):
                live = position < len(group.live)
                self._capacities[host], self._live = after, self._live + live
                self._path.append((host, position))
                yield True
                self._path.pop()
                self._capacities[host], self._live = before, self._live - live

    def _is_promising(self, depth: int) -> bool:
        best = self._best[0] if self._best else -1
        if self._guests[depth] is self._guests[depth - 1]:
            group, position = self._guests[depth], self._path[-1][1]
            may_be_live = (g for g in self._guests[depth:] if g.live)
            # Once one guest of a group moves cold, so does the rest of the group.
            more = sum(g is not group or position < len(group.live) for g in may_be_live)
            return self._live + more > best
        self._budget.steps -= len(self._capacities)
        state = (
            depth,
            frozenset(Counter((self._roles[h], r) for h, r in self._capacities.items()).items()),
        )
        if self._tried.get(state, -1) >= self._live:
            return False
        if len(self._tried) * len(self._capacities) < _MAX_MEMO_ENTRIES:
            self._tried[state] = self._live
        # Until a first dead end or plan, the bound would cost more than it saves.
        if self._best is None and len(self._tried) <= self._groups.index(self._guests[depth]):
            return True
        most = self._most_live(depth)
        return most is not None and self._live + most > best

    def _most_live(self, depth: int) -> int | None:
        """Return an upper bound on the remaining live moves, or None if some guest cannot fit."""
        groups = list(dict.fromkeys(self._guests[depth:]))
        for group in groups:
            if self._copies(group, group.hosts) < group.size:
                return None
        if self._has_flexible_cards:
            demands = (group.demand for group in self._guests[depth:])
            if any(cards.short(list(self._capacities.values()), demands)):
                return None
        alone = {group: min(group.size, self._copies(group, group.live)) for group in groups}
        most = sum(alone.values())
        for index in range(len(groups[0].demand)):
            wanting = [group for group in groups if group.demand[index]]
            everyone = {group: group.size for group in wanting}
            hosts = {host for group in wanting for host in group.hosts}
            if self._served(everyone, hosts, index) < sum(everyone.values()):
                return None
            may_be_live = {group: alone[group] for group in wanting}
            served = self._served(may_be_live, {host for g in wanting for host in g.live}, index)
            most = min(most, sum(alone.values()) - sum(may_be_live.values()) + served)
        return most

    def _copies(self, group: Group, hosts: Sequence[int]) -> int:
        total = 0
        for host in hosts:
            self._budget.steps -= 1
            total += self._capacities[host].copies(group.demand, group.size)
            if total >= group.size:
                break
        return total

    def _served(self, guests: dict[Group, int], hosts: set[int], index: int) -> int:
        """Return an upper bound on how many guests these hosts can supply with one resource."""
        supplies = [self._capacities[host].most(index) for host in hosts]
        self._budget.steps -= len(supplies)
        total, served, most = sum(supplies), 0, sum(guests.values())
        if total == math.inf:
            return most
        smaller = 0
        for group in sorted(guests, key=lambda group: group.demand[index]):
            want = group.demand[index]
            count = min(guests[group], int(total // want))
            total, served = total - count * want, served + count
            # What is left over on each host is of no use to a guest of this size or more.
            most = min(most, smaller + int(sum(each // want for each in supplies)))
            smaller += guests[group]
        return min(served, most)

    def _assignment(self) -> Assignment:
        assignment: Assignment = {group: [] for group in self._groups}
        for group, (host, _) in zip(self._guests, self._path, strict=True):
            assignment[group].append(host)
        return assignment


def hardest_first(groups: Sequence[Group]) -> list[Group]:
    return sorted(
        groups,
        key=lambda g: (-sum(g.demand[FIRST_KIND:]), len(g.hosts), -g.demand[1], -g.demand[0]),
    )
