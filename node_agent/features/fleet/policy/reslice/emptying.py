"""Finds few migrations after which more cards would be idle. It moves nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from node_agent.features.fleet.model import FleetHost, InstanceMove
from node_agent.features.fleet.policy import planner
from node_agent.features.fleet.policy.program import Solve
from node_agent.features.fleet.policy.reslice import wishes
from node_agent.features.fleet.policy.reslice.survey import Candidate
from node_agent.features.fleet.policy.reslice.wishes import Form, Product

Place = tuple[str, str | None]
"""A card, by its host and its address."""


def choose(
    held: Sequence[Candidate],
    products: Mapping[Form, Product],
    lacking: Sequence[int],
    surplus: Sequence[int],
) -> list[Candidate]:
    """Return the cards to empty, those with the fewest guests first.

    A card's guests take free places elsewhere, so its type's surplus must cover the whole card.
    """
    lacking, surplus = list(lacking), list(surplus)
    chosen = []
    for candidate in sorted(held, key=lambda each: (_tenants(each), each.host.name)):
        card = candidate.card
        sizes = [0] * len(lacking)
        for slots in card.slots:
            sizes[products[wishes.form_of(card, slots)].wish] += slots.used + slots.free
        useful = list(map(min, candidate.kinship.gain, lacking))
        # A whole card's guest would only take another whole card.
        is_shared = any(slots.used + slots.free > 1 for slots in card.slots)
        can_be_spared = all(size <= spare for size, spare in zip(sizes, surplus, strict=True))
        if any(useful) and is_shared and can_be_spared and _tenants(candidate):
            chosen.append(candidate)
            wish = max(range(len(useful)), key=useful.__getitem__)
            lacking[wish] -= useful[wish]
            surplus = [spare - size for size, spare in zip(sizes, surplus, strict=True)]
    return chosen


def moves(
    cards: Sequence[Candidate],
    taken: Collection[Place],
    fleet: Mapping[str, FleetHost],
    solve: Solve,
) -> tuple[list[InstanceMove], int]:
    """Return the moves, and how many cards they empty. The cards in `taken` get no guest."""
    leaving = {(card.host.name, card.card.address) for card in cards}
    cards_of: dict[str, set[Place]] = {}
    sources = []
    for name in sorted({name for name, _ in leaving}):
        for guest in fleet[name].guests or ():
            if places := leaving.intersection((name, address) for address in guest.cards):
                cards_of[guest.id] = places
        guests = tuple(guest for guest in fleet[name].guests or () if guest.id in cards_of)
        sources.append(replace(fleet[name], guests=guests))
    others = [_without(host, taken) for host in fleet.values()]
    planned = planner.plan(sources, others, solve).moves
    stuck = {place for move in planned if not move.destination for place in cards_of[move.id]}
    found = [move for move in planned if cards_of[move.id] - stuck]
    return found, len({place for move in found for place in cards_of[move.id]} - stuck)


def _tenants(candidate: Candidate) -> int:
    return sum(slots.used for slots in candidate.card.slots)


def _without(host: FleetHost, taken: Collection[Place]) -> FleetHost:
    kept = tuple(card for card in host.cards or () if (host.name, card.address) not in taken)
    return host if len(kept) == len(host.cards or ()) else replace(host, cards=kept)
