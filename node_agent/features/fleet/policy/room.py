"""What a destination can still take, in a form that the search can add to and compare."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from node_agent.features.fleet.model import Kind, Member, Stock, Tenant

Amounts = tuple[float, ...]
"""vCPUs, MiB, and then a count for each of a drain's kinds."""
SIZES = 2

_Choice = tuple[tuple[tuple[int, int], ...], int]
"""A layout: the most of each kind by its place in `Amounts`, and the most in all."""


class Room(NamedTuple):
    free: Amounts
    """Below zero for a kind, by as much as the `undecided` cards have to supply."""
    undecided: tuple[tuple[_Choice, ...], ...] = ()
    """The cards that can still go one of several ways."""

    def take(self, demand: Amounts) -> "Room | None":
        left = tuple(have - want for have, want in zip(self.free, demand, strict=True))
        if min(left) < 0:
            lacking = tuple(int(-each) if each < 0 else 0 for each in left)
            if not (self.undecided and _can_supply(self.undecided, lacking)):
                return None
        return Room(left, self.undecided)

    def most(self, index: int) -> float:
        """Of one resource, if no other were wanted."""
        best = (
            max(min(dict(limits).get(index, 0), room) for limits, room in card)
            for card in self.undecided
        )
        return self.free[index] + sum(best)

    def copies(self, demand: Amounts, enough: int) -> int:
        counts = (self.most(index) / want for index, want in enumerate(demand) if want)
        return int(min(enough, min(counts, default=enough)))


class Measure:
    """Turns guests and hosts into amounts of the kinds that one drain needs."""

    def __init__(self, guests: Sequence[Tenant]) -> None:
        self.kinds: list[Kind] = sorted({need.kind for guest in guests for need in guest.needs})
        self._places = {kind: index for index, kind in enumerate(self.kinds, SIZES)}
        self._devices: dict[int, Room] = {}

    def demand(self, guest: Tenant) -> Amounts:
        counts = Counter(need.kind for need in guest.needs)
        return (guest.vcpus, guest.memory_mib, *(counts[kind] for kind in self.kinds))

    def room(self, host: Member) -> Room:
        cards = (host.cards or ()) if host.guests_known else ()
        # Members share equal tuples of cards, so their identity saves hashing them.
        if (devices := self._devices.get(id(cards))) is None:
            devices = self._devices[id(cards)] = self._of_cards(cards)
        sizes = (math.inf if n is None else n for n in (host.free_vcpus, host.free_memory_mib))
        return Room((*sizes, *devices.free), devices.undecided)

    def _of_cards(self, cards: Sequence[Stock]) -> Room:
        free, undecided = [0] * len(self.kinds), []
        for card in (each for each in cards if each.takes_guests):
            competing = {name for layout in card.layouts for name in layout.types}
            creatable = {}
            for slots in (each for each in card.slots if each.kind in self._places):
                place = self._places[slots.kind]
                certain = (
                    min(slots.idle, slots.free) if slots.kind.type in competing else slots.free
                )
                free[place - SIZES] += certain
                if slots.free > certain:
                    creatable[slots.kind.type] = place, slots.free - certain
            if creatable:
                undecided.append(
                    tuple(
                        (tuple(creatable[name] for name in types if name in creatable), room)
                        for types, room in card.layouts
                    )
                )
        return Room(tuple(free), tuple(sorted(undecided)))


@functools.lru_cache(maxsize=4096)
def _can_supply(cards: tuple[tuple[_Choice, ...], ...], lacking: tuple[int, ...]) -> bool:
    states = {lacking}
    for card in cards:
        states = {left for state in states for choice in card for left in _after(state, *choice)}
        if any(not any(state) for state in states):
            return True
    return False


def _after(
    lacking: tuple[int, ...], limits: tuple[tuple[int, int], ...], room: int
) -> Iterator[tuple[int, ...]]:
    """What can be left lacking once a card has given what one layout allows."""
    if not limits:
        yield lacking
        return
    (place, most), rest = limits[0], limits[1:]
    most = min(most, room, lacking[place])
    for given in range(most + 1) if rest else (most,):
        left = (*lacking[:place], lacking[place] - given, *lacking[place + 1 :])
        yield from _after(left, rest, room - given)
