"""The hosts of one zone and backend, and where their guests are as a rollout goes on."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from node_agent.features.fleet.model import FleetHost
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts, Capacity, Dimensions
from node_agent.features.fleet.policy.planner import guests_of

_UNLIMITED = 10**12

Move = tuple[int, int]
"""A guest and its destination, by their indexes."""


class Wave(NamedTuple):
    """The hosts that are drained together, and where each of their guests goes."""

    hosts: list[int]
    destinations: dict[int, int]


class Pool:
    """What does not change in a rollout. Hosts and guests are known by their indexes."""

    def __init__(self, hosts: Sequence[FleetHost]) -> None:
        self.hosts = hosts
        self.guests = guests_of(hosts)
        self.dimensions = Dimensions([each.instance for each in self.guests])
        shared: dict[Amounts, Amounts] = {}
        demands = (self.dimensions.demand(each.instance) for each in self.guests)
        self.demands = [shared.setdefault(each, each) for each in demands]
        self.takes_guests = [not host.unavailable and host.backend is not None for host in hosts]
        self.capacities = [self.dimensions.capacity(host) for host in hosts]
        self.emptied = [self.dimensions.emptied(host) for host in hosts]
        self.nothing = (0,) * (FIRST_KIND + len(self.dimensions.kinds))
        numbers = iter(range(len(self.guests)))
        self.residents = [[next(numbers) for _ in host.guests or ()] for host in hosts]

    def supply(self, host: int, capacity: Capacity) -> Amounts:
        """Return the most of each resource that a host with this capacity could give."""
        if not self.takes_guests[host]:
            return self.nothing
        return tuple(min(capacity.most(index), _UNLIMITED) for index in range(len(self.nothing)))

    def total(self, amounts: Iterable[Amounts]) -> Amounts:
        return tuple(map(sum, zip(self.nothing, *amounts, strict=True)))

    def hardest_first(self, guests: Iterable[int]) -> list[int]:
        def difficulty(guest: int) -> tuple[float, ...]:
            demand = self.demands[guest]
            return sum(demand[FIRST_KIND:]), demand[1], demand[0]

        return sorted(guests, key=difficulty, reverse=True)


class Occupancy:
    """Where the guests are now. It finds room for one in nearly constant time.

    A host is queued whenever it gains room. Each size of guest has its own place in the queue, and
    never returns to a host that it has passed, since that host can only have filled up.
    """

    def __init__(self, pool: Pool, to_drain: Sequence[int]) -> None:
        """Guests go to hosts that are done or left alone, or else to the last of `to_drain`."""
        self.pool = pool
        self.capacities = list(pool.capacities)
        self.residents = [list(each) for each in pool.residents]
        self.is_open = list(pool.takes_guests)
        self.is_waiting = [False] * len(pool.hosts)
        for host in to_drain:
            self.is_waiting[host] = True
        settled = [host for host, waits in enumerate(self.is_waiting) if not waits]
        self._queues = (settled, list(reversed(to_drain)))
        self._places: tuple[dict[Amounts, int], ...] = ({}, {})

    def move(self, guest: int, host: int, after: Capacity | None = None) -> None:
        after = after or self.capacities[host].take(self.pool.demands[guest])
        assert after, "a guest was sent to a host that has no room for it"
        self.capacities[host] = after
        self.residents[host].append(guest)

    def place(self, guest: int) -> int | None:
        """Move the guest to the first open host that has room, and return that."""
        demand = self.pool.demands[guest]
        for queue, places in zip(self._queues, self._places, strict=True):
            # Guests of nearly one size share the search for the first host that could do.
            rough = _rounded_down(demand)
            places[rough], after = self._first(queue, places.get(rough, 0), rough)
            if after and rough != demand:
                start = max(places[rough], places.get(demand, 0))
                places[demand], after = self._first(queue, start, demand)
            if after:
                self.move(guest, host := queue[places[demand]], after)
                return host
        return None

    def undo(self, moves: Sequence[Move]) -> None:
        for guest, host in reversed(moves):
            free, flexible = self.capacities[host]
            freed = tuple(map(operator.add, free, self.pool.demands[guest]))
            self.capacities[host] = Capacity(freed, flexible)
            self.residents[host].pop()
        for host in dict.fromkeys(host for _, host in moves):
            self.offer(host)

    def offer(self, host: int) -> None:
        """Open the host to guests, and queue it."""
        self.is_open[host] = self.pool.takes_guests[host]
        self._queues[self.is_waiting[host]].append(host)

    def return_empty(self, host: int) -> None:
        self.capacities[host], self.residents[host] = self.pool.emptied[host], []
        self.is_waiting[host] = False
        self.offer(host)

    def candidates(self, demand: Amounts) -> Iterator[int]:
        """Yield the open hosts that have room for this demand, some of them more than once."""
        for queue, places in zip(self._queues, self._places, strict=True):
            at, after = self._first(queue, places.get(demand, 0), demand)
            places[demand] = at
            while after:
                yield queue[at]
                at, after = self._first(queue, at + 1, demand)

    def _first(self, queue: list[int], start: int, demand: Amounts) -> tuple[int, Capacity | None]:
        for at in range(start, len(queue)):
            if self.is_open[host := queue[at]] and (after := self.capacities[host].take(demand)):
                return at, after
        return len(queue), None


def _rounded_down(demand: Amounts) -> Amounts:
    """Return the demand with its vCPUs and memory rounded down to powers of two."""
    vcpus, memory = int(demand[0]), int(demand[1])
    return (1 << vcpus.bit_length() >> 1, 1 << memory.bit_length() >> 1, *demand[FIRST_KIND:])
