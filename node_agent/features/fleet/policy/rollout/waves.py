"""Fills each wave with as many hosts as the others have room for. It is quick, and not exact."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from node_agent.features.fleet.policy import packing
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts
from node_agent.features.fleet.policy.rollout.pool import Move, Occupancy, Pool, Wave

_FAILURES_THAT_END_A_WAVE = 30
_ROUNDS = 3
_SEARCHES = 100


class Order(NamedTuple):
    """Some waves, and the hosts that are in none."""

    waves: list[Wave]
    stuck: list[int]

    @property
    def cost(self) -> tuple[int, int]:
        return len(self.stuck), len(self.waves)


class Sizes:
    """How much of the pool's free room each host takes away while it is drained.

    That is what its guests need plus what it has free, so moving guests onto it does not change it.
    """

    def __init__(self, pool: Pool) -> None:
        supplies = list(itertools.starmap(pool.supply, enumerate(pool.capacities)))
        self.room = pool.total(supplies)
        self.of = [
            pool.total((supply, *(pool.demands[guest] for guest in guests)))
            for supply, guests in zip(supplies, pool.residents, strict=True)
        ]

    def is_hopeless(self, host: int) -> bool:
        return any(map(operator.gt, self.of[host], self.room))

    def share(self, size: Amounts) -> float:
        return max(
            (part / whole for part, whole in zip(size, self.room, strict=True) if whole), default=0
        )

    def fewest_waves(self, hosts: Collection[int]) -> int:
        """Return a lower bound on the waves that these hosts need."""
        total = tuple(map(sum, zip(*(self.of[host] for host in hosts), strict=True)))
        return max(1, math.ceil(self.share(total) - 1e-15)) if hosts else 0


def order(pool: Pool, sizes: Sizes, hosts: Sequence[int]) -> Order:
    """Return the better of two tries. Large hosts go first, as in packing bins."""

    def by_size(busy_first: bool, early: Collection[int]) -> list[int]:
        def key(host: int) -> tuple[object, ...]:
            devices, guests = sizes.of[host][FIRST_KIND:], len(pool.residents[host])
            share = sizes.share((0, 0, *devices))
            return host not in early, -share, -guests if busy_first else guests

        return sorted(hosts, key=key)

    # With the idle hosts first, fewer guests move twice.
    best = _Builder(pool, sizes, by_size(False, ())).run()
    if best.stuck or len(best.waves) > sizes.fewest_waves(hosts):
        other = _Builder(pool, sizes, by_size(True, set(best.stuck))).run()
        best = min(best, other, key=lambda each: each.cost)
    return best


class _Builder:
    """One try at an order."""

    def __init__(self, pool: Pool, sizes: Sizes, hosts: list[int]) -> None:
        self._pool, self._sizes, self._hosts = pool, sizes, hosts
        self._now = Occupancy(pool, hosts)
        self._room = sizes.room
        self._searches = _SEARCHES

    def run(self) -> Order:
        waves, waiting = list[Wave](), self._hosts
        # Earlier waves gather the free room, so a host that is stuck may fit later.
        for _ in range(_ROUNDS):
            made, alike = len(waves), dict[Amounts, deque[int]]()
            for host in waiting:
                alike.setdefault(self._sizes.of[host][FIRST_KIND:], deque()).append(host)
            waiting = []
            while any(alike.values()):
                if (wave := self._next_wave(alike.values(), waiting)).hosts:
                    waves.append(wave)
            if len(waves) == made:
                break
        return Order(waves, waiting)

    def _next_wave(self, queues: Collection[deque[int]], stuck: list[int]) -> Wave:
        wave = Wave([], {})
        for queue in queues:
            failures = 0
            for _ in range(len(queue)):
                if failures == _FAILURES_THAT_END_A_WAVE:
                    break
                if self._add(host := queue.popleft(), wave):
                    failures = 0
                elif wave.hosts:
                    failures += 1
                    queue.append(host)
                else:
                    stuck.append(host)
        for host in wave.hosts:
            self._now.return_empty(host)
        returned = (self._pool.supply(host, self._pool.emptied[host]) for host in wave.hosts)
        self._room = self._pool.total((self._room, *returned))
        return wave

    def _add(self, host: int, wave: Wave) -> bool:
        """Add the host, if its guests and those that this wave has sent there fit elsewhere."""
        left, now = tuple(map(operator.sub, self._room, self._sizes.of[host])), self._now
        if min(left) < 0:
            return False
        now.is_open[host] = False
        guests = self._pool.hardest_first(now.residents[host])
        moves = self._place_in_turn(guests)
        if moves is None and not wave.hosts:
            moves = self._search(guests)
        if moves is None:
            now.offer(host)
            return False
        wave.hosts.append(host)
        wave.destinations.update(moves)
        self._room = left
        return True

    def _place_in_turn(self, guests: Sequence[int]) -> list[Move] | None:
        moves: list[Move] = []
        for guest in guests:
            if (destination := self._now.place(guest)) is None:
                self._now.undo(moves)
                return None
            moves.append((guest, destination))
        return moves

    def _search(self, guests: Sequence[int]) -> list[Move] | None:
        """Try many orders, among enough hosts for each size of guest.

        A large rollout asks this too often to start the solver each time.
        """
        pool, now = self._pool, self._now
        demands = dict.fromkeys(pool.demands[guest] for guest in guests)
        if not self._searches or any(next(now.candidates(each), None) is None for each in demands):
            return None
        self._searches -= 1
        some = (itertools.islice(now.candidates(each), 4 * len(guests)) for each in demands)
        hosts = list(dict.fromkeys(itertools.chain.from_iterable(some)))
        found = packing.pack(
            [pool.guests[guest] for guest in guests],
            [pool.hosts[host] for host in hosts],
            [now.capacities[host] for host in hosts],
            pool.dimensions,
            solve=None,
        )
        if not found.complete:
            return None
        moves = [
            (g, hosts[at]) for g, at in zip(guests, found.hosts, strict=True) if at is not None
        ]
        for move in moves:
            now.move(*move)
        return moves
