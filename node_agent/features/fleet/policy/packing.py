"""Finds a host for each of some guests, all at once: by first fit, or else by the solver."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from node_agent.features.fleet.model import FleetHost, Instance
from node_agent.features.fleet.policy import cards, greedy, live, program
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts, Capacity, Dimensions
from node_agent.features.fleet.policy.groups import Assignment, Attempt, Group, hardest_first
from node_agent.features.fleet.policy.program import Solve


class Guest(NamedTuple):
    """A guest that has to move, and the host that it leaves."""

    source: FleetHost
    instance: Instance


@dataclass(frozen=True, slots=True)
class Packing:
    """The index of each guest's host, or None for a guest that has none."""

    hosts: list[int | None]
    undecided: bool
    best: bool
    """Whether it is certain that no packing has more live moves."""

    @property
    def complete(self) -> bool:
        return None not in self.hosts


def pack(
    guests: Sequence[Guest],
    hosts: Sequence[FleetHost],
    capacities: Sequence[Capacity],
    dimensions: Dimensions,
    solve: Solve | None,
) -> Packing:
    """Without `solve`, the packing is a quick try, which may miss a plan."""
    alike: dict[tuple[Amounts, bool, object], list[int]] = {}
    for index, (source, instance) in enumerate(guests):
        if not instance.unknown_devices:
            may_be_live = not live.own_obstacles(instance, source)
            origin = live.origin(instance, source) if may_be_live else None
            alike.setdefault((dimensions.demand(instance), may_be_live, origin), []).append(index)
    groups = {
        _group(
            demand, [guests[n] for n in members], is_live, hosts, capacities, len(guests)
        ): members
        for (demand, is_live, _), members in alike.items()
    }
    assignment, impossible, best = _solve(list(groups), capacities, len(guests), solve)
    chosen: list[int | None] = [None] * len(guests)
    for group, members in groups.items():
        for index, host in zip(members, assignment[group], strict=False):
            chosen[index] = host
    impossible |= any(guest.instance.unknown_devices for guest in guests)
    return Packing(chosen, None in chosen and not impossible, best)


def after(
    packing: Packing,
    guests: Sequence[Guest],
    capacities: Sequence[Capacity],
    dimensions: Dimensions,
) -> list[Capacity]:
    """Return what the hosts have left once the guests have moved."""
    left = list(capacities)
    for guest, host in zip(guests, packing.hosts, strict=True):
        if host is not None:
            left[host] = left[host].take(dimensions.demand(guest.instance)) or left[host]
    return left


def _group(
    demand: Amounts,
    guests: Sequence[Guest],
    may_be_live: bool,
    hosts: Sequence[FleetHost],
    capacities: Sequence[Capacity],
    enough: int,
) -> Group:
    """Find candidate hosts for identical guests.

    It stops at `enough`, the drain's number of guests, since the others cannot fill that many.
    """
    live_hosts: list[int] = []
    cold_hosts: list[int] = []
    is_live_on: dict[tuple[int, int], bool] = {}
    wanted = [(index, want) for index, want in enumerate(demand) if want][::-1]
    for index, (host, capacity) in enumerate(zip(hosts, capacities, strict=True)):
        if capacity.flexible:
            if not capacity.take(demand):
                continue
        elif not _has(capacity.free, wanted):
            continue
        key = id(host.versions), id(host.cards)
        if (is_live := is_live_on.get(key)) is None:
            obstacles = live.destination_obstacles(guests[0].instance, guests[0].source, host)
            is_live = may_be_live and not any(obstacles)
            is_live_on[key] = is_live
        if is_live:
            live_hosts.append(index)
        elif len(cold_hosts) < enough:
            cold_hosts.append(index)
        if len(live_hosts if may_be_live else cold_hosts) == enough:
            break
    cold = () if len(live_hosts) == enough else tuple(cold_hosts)
    return Group(demand, len(guests), tuple(live_hosts), cold)


def _has(free: Amounts, wanted: Sequence[tuple[int, float]]) -> bool:
    for index, want in wanted:  # noqa: SIM110 - any() is three times slower, on every host
        if free[index] < want:
            return False
    return True


def _solve(
    groups: Sequence[Group], capacities: Sequence[Capacity], guests: int, solve: Solve | None
) -> tuple[Assignment, bool, bool]:
    """Return the assignment, whether a complete one is impossible, and whether it is the best.

    The groups that have a candidate host for every guest of the drain go last.
    """
    easy = [group for group in groups if len(group.live or group.cold) == guests]
    assignment: Assignment = {}
    left = list(capacities)
    impossible = False
    best = True
    for component in _components([group for group in groups if group not in easy], capacities):
        attempt = _place(component, capacities, None if impossible else solve)
        impossible |= attempt.is_proven and not attempt.is_whole
        best &= attempt.is_proven
        assignment |= attempt.assignment
        for group, hosts in attempt.assignment.items():
            for host in hosts:
                left[host] = left[host].take(group.demand) or left[host]
    assignment |= greedy.first_fit(hardest_first(easy), left)
    return assignment, impossible, best


def _place(groups: Sequence[Group], capacities: Sequence[Capacity], solve: Solve | None) -> Attempt:
    """Place groups that compete for the same hosts."""
    first = Attempt(greedy.first_fit(hardest_first(groups), list(capacities)), is_proven=False)
    if first.is_whole and _has_all_live_moves(first.assignment, capacities):
        return replace(first, is_proven=True)
    is_impossible = _is_plainly_short(groups, capacities)
    if solve and not is_impossible:
        solved = program.assign(groups, capacities, solve)
        if solved.is_whole:
            return solved
        is_impossible = solved.is_proven
    return Attempt(greedy.most_placed(groups, capacities), is_impossible)


def _has_all_live_moves(assignment: Assignment, capacities: Sequence[Capacity]) -> bool:
    """Whether each group has as many live moves as it could have if it were alone."""
    return all(
        sum(host in group.live for host in hosts) >= _room_for(group, group.live, capacities)
        for group, hosts in assignment.items()
    )


def _is_plainly_short(groups: Sequence[Group], capacities: Sequence[Capacity]) -> bool:
    """Whether counting shows that there is no plan, so that the solver need not be started."""
    if any(_room_for(group, group.hosts, capacities) < group.size for group in groups):
        return True
    candidates = [capacities[host] for host in {host for group in groups for host in group.hosts}]
    demands = [group.demand for group in groups for _ in range(group.size)]
    for index, needed in enumerate(map(sum, zip(*demands, strict=True))):
        if needed > sum(capacity.most(index) for capacity in candidates):
            return True
    return any(cards.short(candidates, demands))


def _room_for(group: Group, hosts: Sequence[int], capacities: Sequence[Capacity]) -> int:
    """Return an upper bound on how many of the group's guests these hosts can take."""
    return min(group.size, sum(capacities[host].copies(group.demand, group.size) for host in hosts))


def _components(groups: Sequence[Group], capacities: Sequence[Capacity]) -> Iterator[list[Group]]:
    """Split the groups into sets that share no resource, and so can be placed separately."""
    components: list[tuple[list[Group], set[tuple[int, int]]]] = []
    for group in groups:
        joined = [group]
        wanted = {
            (host, FIRST_KIND if index >= FIRST_KIND and capacities[host].flexible else index)
            for host in group.hosts
            for index, want in enumerate(group.demand)
            if want and capacities[host].free[index] != math.inf
        }
        for others, theirs in [each for each in components if not wanted.isdisjoint(each[1])]:
            components.remove((others, theirs))
            joined = others + joined
            wanted |= theirs
        components.append((joined, wanted))
    return (joined for joined, _ in components)
