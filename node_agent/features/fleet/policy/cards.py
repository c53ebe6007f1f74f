"""A lower bound on the cards that a drain needs, where each can take on only one layout."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from node_agent.features.fleet.policy.capacity import Amounts, Capacity


class CardShortage(NamedTuple):
    """How many cards of one model a drain needs, and how many are available."""

    kind: int
    """The index in `Amounts` of any one of the model's kinds."""
    needed: int
    available: int


def short(capacities: Sequence[Capacity], demands: Iterable[Amounts]) -> Iterator[CardShortage]:
    """Yield the card models that are short.

    Counting slots would miss these, since it counts an empty card once for each of its types.
    """
    demand = tuple(map(sum, zip(*demands, strict=True)))
    cards = [card for capacity in capacities for card in capacity.flexible]
    layouts = {
        (frozenset(kind for kind, _ in limits), min(total, sum(most for _, most in limits)))
        for card in set(cards)
        for limits, total in card
        if limits and total
    }
    families = _merge_overlapping(kinds for kinds, _ in layouts)
    kinds_of = {card: frozenset(k for limits, _ in card for k, _ in limits) for card in set(cards)}
    for model in _merge_overlapping(kinds_of.values()):
        needed = 0
        for family in (each for each in families if each <= model):
            per_card = max(most for kinds, most in layouts if kinds <= family)
            lacking = sum(
                max(0, demand[k] - sum(capacity.free[k] for capacity in capacities)) for k in family
            )
            committed = (
                sum(max(0, -capacity.free[kind]) for kind in family) for capacity in capacities
            )
            needed += max(
                math.ceil(lacking / per_card), sum(math.ceil(n / per_card) for n in committed)
            )
        available = sum(bool(kinds_of[card] & model) for card in cards)
        if needed > available:
            yield CardShortage(min(model), needed, available)


def _merge_overlapping(sets: Iterable[frozenset[int]]) -> list[frozenset[int]]:
    groups: list[frozenset[int]] = []
    for each in filter(None, sets):
        merged = each.union(*(g for g in groups if g & each))
        groups = [*(g for g in groups if not g & each), merged]
    return groups
