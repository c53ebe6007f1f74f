"""Chooses among the idle cards, by an integer program over the kinds of card and of host.

It leaves as little lacking as it can. Then it takes the fewest cards, then breaks the fewest
boards, and then restarts the fewest hosts.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from node_agent.features.fleet.policy.program import Program, Solve
from node_agent.features.fleet.policy.reslice.survey import Candidate, Kinship
from node_agent.model.errors import Refused


class _HostKind(NamedTuple):
    cards: frozenset[tuple[Kinship, int]]
    is_board: bool


def weights(candidates: Sequence[Candidate], size: int) -> list[int]:
    """Return what the lack of one of each type counts for, which is its share of a card."""
    gains = {candidate.kinship.gain for candidate in candidates}
    most = [max((gain[index] for gain in gains), default=0) or 1 for index in range(size)]
    return [math.lcm(*most) // count for count in most]


def choose(
    candidates: Sequence[Candidate],
    lacking: Sequence[int],
    surplus: Sequence[int],
    boards: Collection[str],
    solve: Solve,
) -> list[tuple[Candidate, int]]:
    """Return the cards to reshape, each with the index of the wish that it is to serve."""
    kinships = {candidate.kinship for candidate in candidates}
    useful = {kinship for kinship in kinships if _is_useful(kinship, lacking, surplus)}
    by_host: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        if candidate.kinship in useful:
            by_host.setdefault(candidate.host.name, []).append(candidate)
    if not by_host:
        return []
    hosts: dict[_HostKind, list[str]] = {}
    for name, cards in sorted(by_host.items()):
        kind = _HostKind(frozenset(Counter(card.kinship for card in cards).items()), name in boards)
        hosts.setdefault(kind, []).append(name)

    # Each cost is above all that the lesser ones can add up to.
    most_cards = min(len(candidates), sum(lacking))
    most_hosts = min(len(by_host), most_cards)
    board_cost = most_hosts + 1 if boards else 0
    card_cost = most_hosts * (board_cost + 1) + 1
    lack_cost = card_cost * (most_cards + 1)

    program = Program()
    used = {
        kind: program.variable(min(len(names), most_hosts), 1 + board_cost * kind.is_board)
        for kind, names in hosts.items()
    }
    taken = {
        (kinship, wish): program.variable(math.ceil(lacking[wish] / count), card_cost)
        for kinship in sorted(useful)
        for wish, count in enumerate(kinship.gain)
        if count and lacking[wish]
    }
    for kinship in sorted(useful):
        terms = [(variable, 1) for (alike, _), variable in taken.items() if alike == kinship]
        terms += [(variable, -dict(kind.cards).get(kinship, 0)) for kind, variable in used.items()]
        program.at_most((term for term in terms if term[1]), 0)
    for index, weight in enumerate(weights(candidates, len(lacking))):
        losses = [
            (v, kinship.loss[index]) for (kinship, _), v in taken.items() if kinship.loss[index]
        ]
        if losses:
            program.at_most(losses, surplus[index])
        if lacking[index]:
            left = program.variable(lacking[index], lack_cost * weight)
            gains = [
                (v, -kinship.gain[wish]) for (kinship, wish), v in taken.items() if wish == index
            ]
            program.at_most([*gains, (left, -1)], -lacking[index])
    values = solve(program).values
    if values is None:
        raise Refused("SolverFailed", "The solver has found no plan", "Narrow it with --zone.")
    names = [name for kind, variable in used.items() for name in hosts[kind][: values[variable]]]
    wanted = {key: values[variable] for key, variable in taken.items()}
    return list(_hand_out([card for name in sorted(names) for card in by_host[name]], wanted))


def _is_useful(kinship: Kinship, lacking: Sequence[int], surplus: Sequence[int]) -> bool:
    can_be_spared = all(lost <= spare for lost, spare in zip(kinship.loss, surplus, strict=True))
    return can_be_spared and any(map(min, kinship.gain, lacking))


def _hand_out(
    cards: Sequence[Candidate], wanted: dict[tuple[Kinship, int], int]
) -> Iterator[tuple[Candidate, int]]:
    for card in cards:
        for wish in range(len(card.kinship.gain)):
            if wanted.get((card.kinship, wish)):
                wanted[card.kinship, wish] -= 1
                yield card, wish
                break
