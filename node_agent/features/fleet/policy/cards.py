"""How many cards a drain needs at least, where each can take on only one of its layouts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from node_agent.features.fleet.policy.room import Amounts, Room


class Tally(NamedTuple):
    kind: int
    """Any of the model's kinds, by its place in `Amounts`."""
    needed: int
    available: int


def short(rooms: Sequence[Room], demand: Amounts) -> Iterator[Tally]:
    """A count of slots would have an empty card once for every type that it could carry."""
    cards = [card for room in rooms for card in room.undecided]
    layouts = {
        (frozenset(kind for kind, _ in limits), min(room, sum(most for _, most in limits)))
        for card in set(cards)
        for limits, room in card
        if limits and room
    }
    families = _joined(kinds for kinds, _ in layouts)
    kinds_of = {card: frozenset(k for limits, _ in card for k, _ in limits) for card in set(cards)}
    for model in _joined(kinds_of.values()):
        needed = 0
        for family in (each for each in families if each <= model):
            per_card = max(most for kinds, most in layouts if kinds <= family)
            lacking = sum(max(0, demand[k] - sum(room.free[k] for room in rooms)) for k in family)
            begun = (sum(max(0, -room.free[kind]) for kind in family) for room in rooms)
            needed += max(
                math.ceil(lacking / per_card), sum(math.ceil(n / per_card) for n in begun)
            )
        available = sum(bool(kinds_of[card] & model) for card in cards)
        if needed > available:
            yield Tally(min(model), needed, available)


def _joined(sets: Iterable[frozenset[int]]) -> list[frozenset[int]]:
    groups: list[frozenset[int]] = []
    for each in filter(None, sets):
        groups = [g for g in groups if not g & each] + [
            each.union(*(g for g in groups if g & each))
        ]
    return groups
