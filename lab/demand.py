"""A month of seeded requests on 600 hosts of four L40S, with `reslice` and with a fixed split.

A request goes to any card of its type that has room, as Nova does not pack cards. `reslice` runs
each hour, and a card that it changes is off sale for that hour.
"""

import functools
import heapq
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lab import fleets
from node_agent.features.fleet import reader, reslice, solver
from node_agent.features.fleet.model import Card, FleetHost
from node_agent.features.fleet.policy.reslice.wishes import Wish

HOSTS, CARDS_OF_A_HOST, HOURS = 600, 4, 720
CARDS = HOSTS * CARDS_OF_A_HOST
TYPES, PER_CARD = ("L40S-12Q", "L40S-24Q", "L40S"), (4, 2, 1)
WISHES = (Wish(TYPES[0], 120), Wish(TYPES[1], 60), Wish(TYPES[2], 30))

_LOAD = 0.9
"""The share of the cards that the requests would fill, on average."""
_MEAN_LIFE = 72.0
_SWING = 0.5
"""How far each type's demand rises and falls in the month. The three peak one after the other."""
_STEP = 10


class Request(NamedTuple):
    """A guest's start and end in hours. Those that start at 0 stand for the months before."""

    start: float
    end: float
    type: int


@dataclass
class Outcome:
    split: tuple[int, ...]
    refused: int = 0
    idle_card_hours: int = 0
    restarts: int = 0

    def __str__(self) -> str:
        idle = f"{self.idle_card_hours:,} idle card-hours"
        return f"{self.refused:,} refused, {idle}, {self.restarts:,} restarts"


def month(shifts: bool) -> list[Request]:
    chance = random.Random(0)
    requests: list[Request] = []
    for index, size in enumerate(PER_CARD):
        guests = _LOAD * CARDS / len(TYPES) * size
        starts = [0.0] * int(0.9 * guests)
        hour = 0.0
        while (hour := hour + chance.expovariate(2 * guests / _MEAN_LIFE)) < HOURS:
            swing = _SWING * shifts * math.sin(2 * math.pi * (hour / HOURS + index / len(TYPES)))
            if 2 * chance.random() < 1 + swing:
                starts.append(hour)
        requests += (Request(at, at + chance.expovariate(1 / _MEAN_LIFE), index) for at in starts)
    return sorted(requests)


def best_fixed_split(requests: Sequence[Request]) -> Outcome:
    """Return how the split does that refuses the fewest, in steps of ten cards."""

    @functools.cache
    def refusals(index: int, cards: int) -> int:
        ends: list[float] = []
        refused = 0
        for request in (request for request in requests if request.type == index):
            while ends and ends[0] <= request.start:
                heapq.heappop(ends)
            if len(ends) < cards * PER_CARD[index]:
                heapq.heappush(ends, request.end)
            else:
                refused += 1
        return refused

    shares = range(CARDS // 8, CARDS * 5 // 8, _STEP)
    pairs = itertools.product(shares, shares)
    splits = [(*pair, CARDS - sum(pair)) for pair in pairs if CARDS - sum(pair) in shares]
    return _Cloud(min(splits, key=lambda split: sum(map(refusals, range(3), split)))).run(
        requests, False
    )


def with_reslice(requests: Sequence[Request], split: tuple[int, ...]) -> Outcome:
    return _Cloud(split).run(requests, True)


class _Cloud:
    def __init__(self, split: tuple[int, ...]) -> None:
        self._outcome = Outcome(split)
        self._chance = random.Random(1)
        self._types = [index for index, cards in enumerate(split) for _ in range(cards)]
        self._used = [0] * CARDS
        self._changed_at: dict[int, float] = {}
        self._changing: list[int] = []
        self._room: list[list[int]] = [[] for _ in TYPES]
        """The cards of each type that have room."""
        for card, index in enumerate(self._types):
            self._room[index].append(card)

    def run(self, requests: Sequence[Request], follows: bool) -> Outcome:
        ends: list[tuple[float, int]] = []
        for hour, arriving in itertools.groupby(requests, lambda request: int(request.start)):
            for request in arriving:
                while ends and ends[0][0] <= request.start:
                    self._leave(heapq.heappop(ends)[1])
                if (card := self._place(request.type)) is not None:
                    heapq.heappush(ends, (request.end, card))
            self._outcome.idle_card_hours += self._used.count(0)
            if follows:
                self._reslice((hour + 1) * 3600.0)
        return self._outcome

    def _place(self, index: int) -> int | None:
        if not self._room[index]:
            self._outcome.refused += 1
            return None
        card = self._chance.choice(self._room[index])
        self._used[card] += 1
        if self._used[card] == PER_CARD[index]:
            self._room[index].remove(card)
        return card

    def _leave(self, card: int) -> None:
        if self._used[card] == PER_CARD[self._types[card]]:
            self._room[self._types[card]].append(card)
        self._used[card] -= 1

    def _reslice(self, now: float) -> None:
        for card in self._changing:
            self._room[self._types[card]].append(card)
        self._changing = []
        fleet = reader.Fleet({str(number): self._host(number) for number in range(HOSTS)})
        plan = reslice.plan(fleet, reslice.Question(WISHES, now), solver.solve_here)
        for change in plan.cards:
            card = int(change.host) * CARDS_OF_A_HOST + int(change.card.split()[1])
            self._room[self._types[card]].remove(card)
            self._types[card] = TYPES.index(change.to) if change.to in TYPES else 2
            self._changed_at[card] = now + 1
            self._changing.append(card)
        self._outcome.restarts += len({change.host for change in plan.cards})

    def _host(self, number: int) -> FleetHost:
        cards = range(number * CARDS_OF_A_HOST, (number + 1) * CARDS_OF_A_HOST)
        host = _template()
        assert host.shapes
        states = tuple(
            state._replace(changed_at=self._changed_at.get(card))
            for card, state in zip(cards, host.shapes.cards, strict=True)
        )
        described = tuple(_card(n, self._types[c], self._used[c]) for n, c in enumerate(cards))
        return replace(
            host, name=str(number), cards=described, shapes=host.shapes._replace(cards=states)
        )


def _parsed(kind: str, used: int) -> FleetHost:
    document = fleets.sliced_host("host", [(kind, used)] * CARDS_OF_A_HOST)
    return reader.parse([document], with_shapes=True).hosts["host"]


@functools.cache
def _template() -> FleetHost:
    return _parsed(TYPES[0], 0)


@functools.cache
def _card(position: int, index: int, used: int) -> Card:
    return (_parsed(TYPES[index], used).cards or ())[position]
