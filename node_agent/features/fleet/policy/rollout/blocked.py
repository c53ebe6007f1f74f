"""Says why a host cannot be drained, and how many more cards would free it."""

import heapq
import math
from collections import Counter

from node_agent.features.fleet.model import Blocked, Instance, Kind
from node_agent.features.fleet.policy import shortfalls
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts, Capacity
from node_agent.features.fleet.policy.rollout.pool import Move, Occupancy, Pool
from node_agent.model.text import counted, listed

_NEAREST = 20


class Explainer:
    """Judges each host by the fleet as it is now, which `preflight` can confirm."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._now = Occupancy(pool, ())
        self._nearest: dict[Amounts, list[int]] = {}
        self._per_card = Counter[Kind]()
        self._models = {n.kind: n.model for guest in pool.guests for n in guest.instance.needs}
        for cards in {id(host.cards): host.cards or () for host in pool.hosts}.values():
            for slots in (each for card in cards for each in card.slots):
                size = slots.used + slots.free + slots.reserved
                self._per_card[slots.kind] = max(self._per_card[slots.kind], size)

    def explain(self, host: int) -> Blocked:
        pool, now, moves, stranded = self._pool, self._now, list[Move](), []
        now.is_open[host] = False
        for guest in pool.hardest_first(pool.residents[host]):
            if (destination := now.place(guest)) is None:
                stranded.append(guest)
            else:
                moves.append((guest, destination))
        cards, needs_host = self._cards_for(stranded, host)
        now.undo(moves)
        now.offer(host)
        name, guests = pool.hosts[host].name, [pool.guests[each].instance for each in stranded]
        if not guests:
            message = "It could be drained now, but no order was found that also drains the others."
            return Blocked(name, message)
        more = ", ".join(f"{count} more {model}" for model, count in sorted(cards.items()))
        remedy = f"One more host{f', and {more},' if more else ''}" if needs_host else more
        message = f"No host has room for {listed(map(_describe, guests))}. {remedy} would free it."
        return Blocked(name, message, tuple(each.id for each in guests), dict(cards))

    def _cards_for(self, guests: list[int], source: int) -> tuple[Counter[str], bool]:
        """Add cards where each guest lacks fewest. Say too whether one needs a new host."""
        spare = Capacity((math.inf, math.inf, *self._pool.nothing[FIRST_KIND:]))
        changed, cards, needs_host = dict[int, Capacity](), Counter[str](), False
        for demand in (self._pool.demands[guest] for guest in guests):
            hosts = (host for host in (*changed, *self._nearest_to(demand)) if host != source)
            now = {host: changed.get(host) or self._now.capacities[host] for host in hosts}
            roomy = [host for host, capacity in now.items() if _is_roomy(capacity, demand)]
            if roomy:
                host = min(roomy, key=lambda each: sum(_lacking(now[each], demand)))
                changed[host] = self._with_cards(now[host], demand, cards)
            else:
                spare, needs_host = self._with_cards(spare, demand, cards), True
        return cards, needs_host

    def _with_cards(self, capacity: Capacity, demand: Amounts, cards: Counter[str]) -> Capacity:
        """Return what is left of the capacity, with the cards that the demand lacks put in."""
        kinds = self._pool.dimensions.kinds
        sizes = [max(1, self._per_card[kind]) for kind in kinds]
        # Cards that are free for this type may be needed for another. Then all are new.
        for lacking in (_lacking(capacity, demand), demand[FIRST_KIND:]):
            added = [math.ceil(each / size) for each, size in zip(lacking, sizes, strict=True)]
            more = (0, 0, *(count * size for count, size in zip(added, sizes, strict=True)))
            free = tuple(have + new for have, new in zip(capacity.free, more, strict=True))
            if left := Capacity(free, capacity.flexible).take(demand):
                break
        for kind, count in zip(kinds, added, strict=True):
            cards.update([self._models[kind]] * count)
        return left or capacity

    def _nearest_to(self, demand: Amounts) -> list[int]:
        if demand not in self._nearest:
            pool = self._pool
            hosts = (host for host, takes in enumerate(pool.takes_guests) if takes)
            roomy = (host for host in hosts if _is_roomy(pool.capacities[host], demand))
            self._nearest[demand] = heapq.nsmallest(
                _NEAREST, roomy, key=lambda host: sum(_lacking(pool.capacities[host], demand))
            )
        return self._nearest[demand]


def _is_roomy(capacity: Capacity, demand: Amounts) -> bool:
    return capacity.free[0] >= demand[0] and capacity.free[1] >= demand[1]


def _lacking(capacity: Capacity, demand: Amounts) -> Amounts:
    wanted = enumerate(demand[FIRST_KIND:], FIRST_KIND)
    return tuple(want and max(0, want - capacity.most(index)) for index, want in wanted)


def _describe(guest: Instance) -> str:
    held = Counter(map(shortfalls.label, guest.needs))
    devices = (f"{count}x {label}" for label, count in held.items())
    needs = ", ".join((*devices, counted(guest.vcpus, "vCPU"), f"{guest.memory_mib} MiB"))
    return f"{guest.name} ({needs})"
