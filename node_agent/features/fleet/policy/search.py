"""Finds places for guests that compete for the same hosts, with as many live moves as can be.

It is a depth-first search with bounds. Guests that are alike are placed in one order only, and
of hosts that are alike only one is tried, so that the usual fleet leaves it little to try.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from node_agent.features.fleet.policy import cards
from node_agent.features.fleet.policy.room import SIZES, Amounts, Room

_REMEMBERED_ROOMS = 50_000


@dataclass(frozen=True, eq=False, slots=True)
class Party:
    """Guests that are alike, and the hosts that could take one of them."""

    demand: Amounts
    size: int
    live: tuple[int, ...]
    cold: tuple[int, ...]


Places = dict[Party, list[int]]


@dataclass(frozen=True, slots=True)
class Found:
    places: Places | None
    exhaustive: bool
    """Whether it is certain that there is no better plan, or none at all."""


class Budget:
    """Counted in syncs and not in seconds, so that the same fleet gives the same answer."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


class Search:
    def __init__(self, parties: Sequence[Party], rooms: Sequence[Room], budget: Budget) -> None:
        self._parties = hardest_first(parties)
        self._rooms = {host: rooms[host] for p in parties for host in (*p.live, *p.cold)}
        self._has_choices = any(room.undecided for room in self._rooms.values())
        self._budget = budget
        self._guests = [party for party in self._parties for _ in range(party.size)]
        roles: dict[int, list[tuple[int, bool]]] = {host: [] for host in self._rooms}
        for index, party in enumerate(self._parties):
            for host in (*party.live, *party.cold):
                roles[host].append((index, host in party.live))
        numbers: dict[object, int] = {}
        self._roles = {
            host: numbers.setdefault(tuple(r), len(numbers)) for host, r in roles.items()
        }
        self._path: list[tuple[int, int]] = []
        """For each guest so far, its host and that host's place among its candidates."""
        self._live = 0
        self._best: tuple[int, Places] | None = None
        self._tried: dict[object, int] = {}

    def run(self) -> Found:
        most = self._most_live(0)
        stack = [] if most is None else [self._options(0)]
        while stack:
            if self._budget.steps <= 0:
                return Found(self._best[1] if self._best else None, exhaustive=False)
            if not next(stack[-1], False):
                stack.pop()
            elif len(self._path) == len(self._guests):
                if self._best is None or self._live > self._best[0]:
                    self._best = self._live, self._places()
                if self._live == most:
                    break
            elif self._is_promising(len(self._path)):
                stack.append(self._options(len(self._path)))
        return Found(self._best[1] if self._best else None, exhaustive=True)

    def _options(self, depth: int) -> Iterator[bool]:
        """Each puts the guest at this depth somewhere, until the next is asked for."""
        party = self._guests[depth]
        first = self._path[-1][1] if depth and self._guests[depth - 1] is party else 0
        candidates, seen = (*party.live, *party.cold), set()
        for position in range(first, len(candidates)):
            host = candidates[position]
            before = self._rooms[host]
            self._budget.steps -= 1
            if (self._roles[host], before) in seen:
                continue
            seen.add((self._roles[host], before))
            if after := before.take(party.demand):
                live = position < len(party.live)
                self._rooms[host], self._live = after, self._live + live
                self._path.append((host, position))
                yield True
                self._path.pop()
                self._rooms[host], self._live = before, self._live - live

    def _is_promising(self, depth: int) -> bool:
        best = self._best[0] if self._best else -1
        if self._guests[depth] is self._guests[depth - 1]:
            party, position = self._guests[depth], self._path[-1][1]
            hopeful = (p for p in self._guests[depth:] if p.live)
            # Once one of a party has gone cold, the rest of it follow.
            more = sum(p is not party or position < len(party.live) for p in hopeful)
            return self._live + more > best
        self._budget.steps -= len(self._rooms)
        state = (
            depth,
            frozenset(Counter((self._roles[h], r) for h, r in self._rooms.items()).items()),
        )
        if self._tried.get(state, -1) >= self._live:
            return False
        if len(self._tried) * len(self._rooms) < _REMEMBERED_ROOMS:
            self._tried[state] = self._live
        # Until a first dead end or plan, the bound would cost more than it saves.
        if self._best is None and len(self._tried) <= self._parties.index(self._guests[depth]):
            return True
        most = self._most_live(depth)
        return most is not None and self._live + most > best

    def _most_live(self, depth: int) -> int | None:
        """No more of the guests from here on can move live. None if they cannot all be placed."""
        parties = list(dict.fromkeys(self._guests[depth:]))
        for party in parties:
            if self._copies(party, (*party.live, *party.cold)) < party.size:
                return None
        if self._has_choices:
            demands = (party.demand for party in self._guests[depth:])
            if any(
                cards.short(list(self._rooms.values()), tuple(map(sum, zip(*demands, strict=True))))
            ):
                return None
        alone = {party: min(party.size, self._copies(party, party.live)) for party in parties}
        most = sum(alone.values())
        for index in range(len(parties[0].demand)):
            wanting = [party for party in parties if party.demand[index]]
            everyone = {party: party.size for party in wanting}
            hosts = {host for party in wanting for host in (*party.live, *party.cold)}
            if self._served(everyone, hosts, index) < sum(everyone.values()):
                return None
            hopeful = {party: alone[party] for party in wanting}
            served = self._served(hopeful, {host for p in wanting for host in p.live}, index)
            most = min(most, sum(alone.values()) - sum(hopeful.values()) + served)
        return most

    def _copies(self, party: Party, hosts: Sequence[int]) -> int:
        total = 0
        for host in hosts:
            self._budget.steps -= 1
            total += self._rooms[host].copies(party.demand, party.size)
            if total >= party.size:
                break
        return total

    def _served(self, guests: dict[Party, int], hosts: set[int], index: int) -> int:
        """At most this many of them get their share of one resource from these hosts."""
        supplies = [self._rooms[host].most(index) for host in hosts]
        self._budget.steps -= len(supplies)
        total, served, most = sum(supplies), 0, sum(guests.values())
        if total == math.inf:
            return most
        smaller = 0
        for party in sorted(guests, key=lambda party: party.demand[index]):
            want = party.demand[index]
            count = min(guests[party], int(total // want))
            total, served = total - count * want, served + count
            # What is left over on each host is of no use to a guest of this size or more.
            most = min(most, smaller + int(sum(each // want for each in supplies)))
            smaller += guests[party]
        return min(served, most)

    def _places(self) -> Places:
        places: Places = {party: [] for party in self._parties}
        for party, (host, _) in zip(self._guests, self._path, strict=True):
            places[party].append(host)
        return places


def hardest_first(parties: Sequence[Party]) -> list[Party]:
    return sorted(parties, key=_freedom)


def _freedom(party: Party) -> tuple[float, ...]:
    return (
        -sum(party.demand[SIZES:]),
        len(party.live) + len(party.cold),
        -party.demand[1],
        -party.demand[0],
    )
