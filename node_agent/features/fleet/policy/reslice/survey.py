"""Counts what is free and what is on its way, and finds the cards that could be reshaped."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from node_agent.features.fleet.model import Card, Drain, FleetHost, Kind, Reshapable
from node_agent.features.fleet.policy.reslice import wishes
from node_agent.features.fleet.policy.reslice.wishes import Form, Product
from node_agent.model.order import LAPSES_AFTER, PASSTHROUGH
from node_agent.policy.catalogue import is_on_a_board

_PASSING = {"layout", "cleaning"}

Counts = tuple[int, ...]
"""A number for each wish."""


class Kinship(NamedTuple):
    """All that matters of a card to a plan, so that cards which are alike can be counted."""

    loss: Counts
    """How many of each type are free on it now."""
    gain: Counts
    """How many of each type it could carry instead."""
    model: str


class Candidate(NamedTuple):
    """A card that could be reshaped, at once or when its guests have left."""

    host: FleetHost
    card: Card
    tag: str
    kinship: Kinship


@dataclass(slots=True)
class Survey:
    """The state of the fleet, as far as the wishes go."""

    free: list[int]
    coming: list[int]
    """What the cards that are being reshaped will add."""
    for_drains: list[int]
    """How many of the free ones the drains in progress are going to take."""
    idle: list[Candidate] = field(default_factory=list)
    held: list[Candidate] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """How many idle cards of the named types may not be taken, by reason."""
    whole_boards: set[str] = field(default_factory=set)


def needs_of(drain: Drain, fleet: Mapping[str, FleetHost]) -> dict[str, Counter[Kind]]:
    """Return the devices that the drain takes on each destination."""
    guests = {guest.id: guest for name in drain.hosts for guest in fleet[name].guests or ()}
    needs: dict[str, Counter[Kind]] = {}
    for move in drain.moves:
        if move.destination:
            kinds = (need.kind for need in guests[move.id].needs)
            needs.setdefault(move.destination, Counter()).update(kinds)
    return needs


class Surveyor:
    """Goes through the hosts once."""

    def __init__(
        self, products: Mapping[Form, Product], size: int, now: float, rest: float
    ) -> None:
        self._products = products
        self._forms = wishes.by_name(products)
        self._size = size
        self._now = now
        self._rest = rest
        self._free: dict[int, tuple[Counts, bool]] = {}
        self._gains: dict[tuple[str, bool, bool], Counts] = {}

    def survey(self, hosts: Iterable[FleetHost], drained: Mapping[str, Counter[Kind]]) -> Survey:
        found = Survey([0] * self._size, [0] * self._size, [0] * self._size)
        for host in hosts:
            if not host.unavailable and host.guests_known and host.cards:
                self._add_host(found, host, host.cards, Counter(drained.get(host.name)))
        return found

    def _add_host(
        self, found: Survey, host: FleetHost, cards: Sequence[Card], drained: Counter[Kind]
    ) -> None:
        reshapable = {card.address: card for card in host.shapes.cards} if host.shapes else {}
        why_not_host = _why_not_host(host)
        if all(is_on_a_board(card.id) and _is_whole(card) for card in cards) and cards[1:]:
            found.whole_boards.add(host.name)
        # A drain's guests go to the cards that are in use first.
        for card in sorted(cards, key=lambda card: not card.held) if drained else cards:
            state = reshapable.get(card.address or "")
            if state and not why_not_host and (becoming := self._becoming(host, card, state)):
                found.whole_boards.discard(host.name)
                form = self._forms.get((card.model, becoming.casefold()))
                if form:
                    found.coming[self._products[form].wish] += self._products[form].per_card or 0
                continue
            if not card.takes_guests or card.fenced_by:
                continue
            loss, is_all_named = self._free_on(card)
            for index, count in enumerate(loss):
                found.free[index] += count
            is_needed = bool(drained) and self._keep_for_drain(found, card, drained)
            if not is_all_named or not (any(loss) or card.held):
                continue
            why_not = why_not_host or self._why_not_card(state, is_needed)
            if state and not why_not:
                kinship = Kinship(loss, self._gain(card.model, state), card.model)
                candidates = found.held if card.held else found.idle
                candidates.append(Candidate(host, card, state.tag, kinship))
            elif why_not and not card.held:
                found.left_out[why_not] += 1

    def _becoming(self, host: FleetHost, card: Card, state: Reshapable) -> str | None:
        """Return what the card is on its way to, also by an order that its host has not seen."""
        for order in (host.shapes and host.shapes.orders) or ():
            if order.card != state.tag or card.held or self._now - order.time > LAPSES_AFTER:
                continue
            # It can have its shape, and still wait for its fence to lift or for a cleaning.
            is_closed = card.fenced_by or not any(slots.free for slots in card.slots)
            if order.time != state.answered or (is_closed and set(card.fenced_by) <= _PASSING):
                return order.type
        return state.becoming

    def _why_not_card(self, state: Reshapable | None, is_needed: bool) -> str | None:
        if state is None:
            return "in no layout"
        if is_needed:
            return "kept for a drain"
        is_resting = state.changed_at is not None and self._now - state.changed_at < self._rest
        return "resting after a change" if is_resting else None

    def _keep_for_drain(self, found: Survey, card: Card, drained: Counter[Kind]) -> bool:
        is_needed = False
        for slots in card.slots:
            if taken := min(slots.free, drained[slots.kind]):
                is_needed = True
                drained[slots.kind] -= taken
                if product := self._products.get(wishes.form_of(card, slots)):
                    found.for_drains[product.wish] += taken
        return is_needed

    def _free_on(self, card: Card) -> tuple[Counts, bool]:
        """Return what is free on the card, and whether all that it is sold as has been named."""
        if id(card) not in self._free:
            counts = [0] * self._size
            products = [self._products.get(wishes.form_of(card, slots)) for slots in card.slots]
            for slots, product in zip(card.slots, products, strict=True):
                if product:
                    counts[product.wish] += slots.free
            is_reserved = any(slots.reserved for slots in card.slots) and not card.held
            self._free[id(card)] = (
                tuple(counts),
                bool(products) and all(products) and not is_reserved,
            )
        return self._free[id(card)]

    def _gain(self, model: str, state: Reshapable) -> Counts:
        key = model, state.can_share, state.can_pass_through
        if key not in self._gains:
            counts = [0] * self._size
            for form, product in self._products.items():
                is_able = state.can_pass_through if form.number == PASSTHROUGH else state.can_share
                if form.model == model and is_able:
                    counts[product.wish] = max(counts[product.wish], product.per_card or 0)
            self._gains[key] = tuple(counts)
        return self._gains[key]


def _why_not_host(host: FleetHost) -> str | None:
    if not (host.shapes and host.shapes.cards):
        return "on a host that cannot restart Nova by itself"
    if host.shapes.orders is None:
        return "on a host whose shapes annotation is malformed"
    has_failed = host.layout_drift and host.layout_drift[0] not in ("Waiting", "Drifted")
    return "on a host whose layout has failed" if has_failed else None


def _is_whole(card: Card) -> bool:
    return any(wishes.form_of(card, slots).number == PASSTHROUGH for slots in card.slots)
