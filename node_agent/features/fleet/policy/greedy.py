"""Places guests without backtracking. This is quick, but cannot prove that no plan exists."""

import random
from collections.abc import Iterable, Sequence

from node_agent.features.fleet.policy.capacity import FIRST_KIND, Capacity
from node_agent.features.fleet.policy.groups import Assignment, Group, hardest_first

_MOST_TRIES = 200
_MOST_STEPS = 20_000
"""The work is counted in steps and not in seconds, so that a fleet always gets the same answer."""


def first_fit(groups: Iterable[Group], capacities: list[Capacity]) -> Assignment:
    """Place as many guests as fit, in this order. It updates `capacities` in place."""
    assignment: Assignment = {}
    for group in groups:
        hosts = assignment.setdefault(group, [])
        for host in group.hosts:
            while len(hosts) < group.size and (after := capacities[host].take(group.demand)):
                capacities[host] = after
                hosts.append(host)
    return assignment


def most_placed(groups: Sequence[Group], capacities: Sequence[Capacity]) -> Assignment:
    """Return the best of many tries. The guests that one try leaves over go first in the next."""
    hardest = hardest_first(groups)
    first_fits = (first_fit(order, list(capacities)) for order in (hardest, hardest[::-1]))
    best = max(first_fits, key=_count)
    order = [group for group in hardest for _ in range(group.size)]
    steps_per_try = sum(1 + len(group.hosts) for group in order)
    rng = random.Random(0)
    for _ in range(min(_MOST_TRIES, 1 + _MOST_STEPS // steps_per_try)):
        if _count(best) == len(order):
            break
        left = {host: capacities[host] for group in groups for host in group.hosts}
        assignment: Assignment = {group: [] for group in groups}
        placed: list[Group] = []
        stranded: list[Group] = []
        for group in order:
            if (host := _place(group, left, rng)) is None:
                stranded.append(group)
            else:
                placed.append(group)
                assignment[group].append(host)
        best = max(best, assignment, key=_count)
        order = stranded + placed
    return best


def _place(group: Group, left: dict[int, Capacity], rng: random.Random) -> int | None:
    """Pick a host at random. It favours cards that carry the type, to keep the empty ones free."""
    kinds = [index for index, want in enumerate(group.demand) if want and index >= FIRST_KIND]
    for hosts in (group.live, group.cold):
        fitting = {host: after for host in hosts if (after := left[host].take(group.demand))}
        same_type = [host for host in fitting if any(left[host].free[index] < 0 for index in kinds)]
        if fitting:
            host = rng.choice(same_type if same_type and rng.random() < 0.95 else list(fitting))
            left[host] = fitting[host]
            return host
    return None


def _count(assignment: Assignment) -> int:
    return sum(map(len, assignment.values()))
