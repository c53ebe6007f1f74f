"""A destination's free capacity, in a form that a planner can subtract from and compare."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from node_agent.features.fleet.model import Card, FleetHost, Instance, Kind, Need

Amounts = tuple[float, ...]
"""A vector of vCPUs, MiB of memory, and then a count for each kind of device in the drain."""
FIRST_KIND = 2

_Layout = tuple[tuple[tuple[int, int], ...], int]
"""The (index in `Amounts`, maximum) pair for each kind in a layout, and its total maximum."""


class Capacity(NamedTuple):
    """What one host can still take."""

    free: Amounts
    """The free amounts. A negative one is how many the `flexible` cards have to supply."""
    flexible: tuple[tuple[_Layout, ...], ...] = ()
    """The layouts of each card that can still take on any of several."""

    def take(self, demand: Amounts) -> "Capacity | None":
        """Return what is left after this demand, or None if it does not fit."""
        left = tuple(map(operator.sub, self.free, demand))
        if min(left) < 0:
            lacking = tuple(int(-each) if each < 0 else 0 for each in left)
            if not (self.flexible and _can_supply(self.flexible, lacking)):
                return None
        return Capacity(left, self.flexible)

    def most(self, index: int) -> float:
        """Return how much of one resource is available if no other is needed."""
        best = (
            max(min(dict(limits).get(index, 0), total) for limits, total in card)
            for card in self.flexible
        )
        return self.free[index] + sum(best)

    def copies(self, demand: Amounts, enough: int) -> int:
        """Return an upper bound, at most `enough`, on how often the demand fits."""
        counts = (self.most(index) / want for index, want in enumerate(demand) if want)
        return int(min(enough, min(counts, default=enough)))


class Dimensions:
    """Converts guests and hosts into `Amounts` of the kinds of device that one drain needs."""

    def __init__(self, guests: Sequence[Instance]) -> None:
        self.kinds: list[Kind] = sorted({need.kind for guest in guests for need in guest.needs})
        self._indexes = {kind: index for index, kind in enumerate(self.kinds, FIRST_KIND)}
        self._devices: dict[int, Capacity] = {}
        self._demands: dict[tuple[Need, ...], Amounts] = {}

    def demand(self, guest: Instance) -> Amounts:
        if (devices := self._demands.get(guest.needs)) is None:
            counts = Counter(need.kind for need in guest.needs)
            devices = self._demands[guest.needs] = tuple(counts[kind] for kind in self.kinds)
        return (guest.vcpus, guest.memory_mib, *devices)

    def capacity(self, host: FleetHost) -> Capacity:
        cards = (host.cards or ()) if host.guests_known else ()
        # Hosts share equal tuples of cards, so their identity saves hashing them.
        if (devices := self._devices.get(id(cards))) is None:
            devices = self._devices[id(cards)] = self._of_cards(cards)
        sizes = (math.inf if n is None else n for n in (host.free_vcpus, host.free_memory_mib))
        return Capacity((*sizes, *devices.free), devices.flexible)

    def emptied(self, host: FleetHost) -> Capacity:
        """Return what the host could take if its guests had left. Fenced cards stay fenced."""
        now, guests = self.capacity(host), map(self.demand, host.guests or ())
        freed = [sum(each) for each in zip([0] * len(now.free), *guests, strict=True)]
        fit, unfit = Counter[Kind](), Counter[Kind]()
        for card in host.cards or ():
            for slots in card.slots:
                (fit if card.takes_guests else unfit)[slots.kind] += slots.used
        for kind, index in self._indexes.items():
            freed[index] = max(0, min(fit[kind], freed[index] - unfit[kind]))
        return Capacity(tuple(map(operator.add, now.free, freed)), now.flexible)

    def _of_cards(self, cards: Sequence[Card]) -> Capacity:
        free, flexible = [0] * len(self.kinds), []
        for card in (each for each in cards if each.takes_guests):
            competing = {name for layout in card.layouts for name in layout.types}
            creatable = {}
            for slots in (each for each in card.slots if each.kind in self._indexes):
                index = self._indexes[slots.kind]
                competes = slots.kind.type in competing
                certain = min(slots.idle, slots.free) if competes else slots.free
                free[index - FIRST_KIND] += certain
                if slots.free > certain:
                    creatable[slots.kind.type] = index, slots.free - certain
            if creatable:
                flexible.append(
                    tuple(
                        (tuple(creatable[name] for name in types if name in creatable), total)
                        for types, total in card.layouts
                    )
                )
        return Capacity(tuple(free), tuple(sorted(flexible)))


@functools.lru_cache(maxsize=4096)
def _can_supply(cards: tuple[tuple[_Layout, ...], ...], lacking: tuple[int, ...]) -> bool:
    states = {lacking}
    for card in cards:
        states = {left for state in states for layout in card for left in _after(state, *layout)}
        if any(not any(state) for state in states):
            return True
    return False


def _after(
    lacking: tuple[int, ...], limits: tuple[tuple[int, int], ...], total: int
) -> Iterator[tuple[int, ...]]:
    """Yield each shortage that can remain once a card has supplied what one layout allows."""
    if not limits:
        yield lacking
        return
    (index, most), rest = limits[0], limits[1:]
    most = min(most, total, lacking[index])
    for given in range(most + 1) if rest else (most,):
        left = (*lacking[:index], lacking[index] - given, *lacking[index + 1 :])
        yield from _after(left, rest, total - given)
