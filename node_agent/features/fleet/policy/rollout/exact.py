"""The best order for a small pool, as an integer program: fewest stuck hosts, then fewest waves."""

import math
from collections import Counter
from collections.abc import Sequence

from node_agent.features.fleet.policy.capacity import Amounts
from node_agent.features.fleet.policy.program import Program, Solve
from node_agent.features.fleet.policy.rollout.pool import Pool, Wave
from node_agent.features.fleet.policy.rollout.waves import Order

_MOST_HOSTS, _MOST_VARIABLES = 10, 600

_Arrivals = dict[tuple[Amounts, int], int]
"""For each size of guest and each host, the variable that counts the guests moved there."""


def order(pool: Pool, hosts: Sequence[int], most_waves: int, solve: Solve) -> Order | None:
    """Return None if the pool is too large, or the solver has found nothing."""
    moving = Counter(pool.demands[guest] for host in hosts for guest in pool.residents[host])
    takers = [host for host, takes in enumerate(pool.takes_guests) if takes]
    if len(hosts) > _MOST_HOSTS or len(moving) * len(takers) * most_waves > _MOST_VARIABLES:
        return None
    program, steps = Program(), range(most_waves)
    drained = {host: [program.variable(1, -most_waves - 1) for _ in steps] for host in hosts}
    used = [program.variable(1, 1) for _ in steps]
    arrivals = [
        {(d, h): program.variable(n) for d, n in moving.items() for h in takers} for _ in steps
    ]
    for waves in drained.values():
        program.at_most(((each, 1) for each in waves), 1)
        for step in steps:
            program.at_most([(waves[step], 1), (used[step], -1)], 0)
    for step in steps:
        if step:
            program.at_most([(used[step], 1), (used[step - 1], -1)], 0)
        for demand in moving:
            _account_for(program, pool, demand, arrivals[step], drained, step)
        for host in takers:
            load = [(arrivals[step][demand, host], demand) for demand in moving]
            load += ((each, _loss(pool, host)) for each in drained.get(host, [])[:step])
            program.fit(pool.capacities[host], load)
        for (demand, host), now in arrivals[step].items():
            # Guests leave a host in its wave, and at no other time.
            leaves = [drained[host][step]] if host in drained else []
            count = moving[demand]
            program.at_most([(now, 1), *((each, count) for each in leaves)], count)
            if step:
                before = arrivals[step - 1][demand, host]
                program.at_most([(before, 1), (now, -1), *((each, -count) for each in leaves)], 0)
    values = solve(program).values
    return None if values is None else _read(pool, values, drained, arrivals)


def _account_for(
    program: Program,
    pool: Pool,
    demand: Amounts,
    arrivals: _Arrivals,
    drained: dict[int, list[int]],
    step: int,
) -> None:
    """Require that every guest of this size that has left its first host is on another."""
    terms: list[tuple[int, float]] = [(v, 1) for (d, _), v in arrivals.items() if d == demand]
    for host, waves in drained.items():
        if count := sum(pool.demands[guest] == demand for guest in pool.residents[host]):
            terms += ((each, -count) for each in waves[: step + 1])
    program.exactly(terms, 0)


def _loss(pool: Pool, host: int) -> Amounts:
    """Return the room that a host gains by its drain, as a negative demand."""
    pairs = zip(pool.capacities[host].free, pool.emptied[host].free, strict=True)
    return tuple(0 if before == math.inf else before - after for before, after in pairs)


def _read(
    pool: Pool, values: list[int], drained: dict[int, list[int]], arrivals: list[_Arrivals]
) -> Order:
    residents, waves = [list(each) for each in pool.residents], []
    for step, counts in enumerate(arrivals):
        wave = Wave([host for host, each in drained.items() if values[each[step]]], {})
        leaving: dict[Amounts, list[int]] = {}
        for host in wave.hosts:
            for guest in residents[host]:
                leaving.setdefault(pool.demands[guest], []).append(guest)
            residents[host] = []
        for (demand, host), now in counts.items():
            for _ in range(values[now] - (values[arrivals[step - 1][demand, host]] if step else 0)):
                wave.destinations[guest := leaving[demand].pop()] = host
                residents[host].append(guest)
        if wave.hosts:
            waves.append(wave)
    return Order(
        waves, [host for host, each in drained.items() if not any(values[v] for v in each)]
    )
