"""Places guests without second thoughts: quick, and able to prove nothing."""

import random
from collections.abc import Iterable, Sequence

from node_agent.features.fleet.policy.room import SIZES, Room
from node_agent.features.fleet.policy.search import Budget, Party, Places, hardest_first


def first_fit(parties: Iterable[Party], rooms: list[Room]) -> Places:
    """As many as fit, in this order. It uses up `rooms`."""
    places: Places = {}
    for party in parties:
        hosts = places.setdefault(party, [])
        for host in (*party.live, *party.cold):
            while len(hosts) < party.size and (after := rooms[host].take(party.demand)):
                rooms[host] = after
                hosts.append(host)
    return places


def most_placed(parties: Sequence[Party], rooms: Sequence[Room], budget: Budget) -> Places:
    """The best of many tries. Whoever was left over in one goes first in the next."""
    hardest = hardest_first(parties)
    best = max((first_fit(order, list(rooms)) for order in (hardest, hardest[::-1])), key=_count)
    order = [party for party in hardest for _ in range(party.size)]
    chance = random.Random(0)
    while budget.steps > 0 and _count(best) < len(order):
        left = {host: rooms[host] for party in parties for host in (*party.live, *party.cold)}
        places: Places = {party: [] for party in parties}
        placed, stranded = list[Party](), list[Party]()
        for party in order:
            host = _place(party, left, chance, budget)
            (stranded if host is None else placed).append(party)
            places[party] += [] if host is None else [host]
        best, order = max(best, places, key=_count), stranded + placed
    return best


def _place(
    party: Party, left: dict[int, Room], chance: random.Random, budget: Budget
) -> int | None:
    """Mostly on a host whose card already carries its type, which leaves the empty ones."""
    budget.steps -= 1 + len(party.live) + len(party.cold)
    kinds = [index for index, want in enumerate(party.demand) if want and index >= SIZES]
    for hosts in (party.live, party.cold):
        fitting = {host: after for host in hosts if (after := left[host].take(party.demand))}
        begun = [host for host in fitting if any(left[host].free[index] < 0 for index in kinds)]
        if fitting:
            host = chance.choice(begun if begun and chance.random() < 0.95 else list(fitting))
            left[host] = fitting[host]
            return host
    return None


def _count(places: Places) -> int:
    return sum(map(len, places.values()))
