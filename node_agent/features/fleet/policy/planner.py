"""Plans a drain: a strategy and a destination for every guest, or what is short."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from node_agent.features.fleet.model import (
    Drain,
    FleetHost,
    Instance,
    InstanceMove,
    Shortfall,
    Strategy,
)
from node_agent.features.fleet.policy import greedy, live, shortfalls
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Amounts, Capacity, Dimensions
from node_agent.features.fleet.policy.search import Assignment, Budget, Group, Search, hardest_first
from node_agent.model.text import counted, listed
from node_agent.policy import versions

STEPS = 300_000
_STEPS_IF_IMPOSSIBLE = 20_000


@dataclass(frozen=True, slots=True)
class _Solution:
    assignment: Assignment
    complete: bool
    undecided: bool
    best: bool


def plan(
    source: FleetHost, guests: Sequence[Instance], fleet: Iterable[FleetHost], steps: int = STEPS
) -> Drain:
    hosts, left_out = _destinations(source, fleet)
    dimensions = Dimensions(guests)
    capacities = [dimensions.capacity(host) for host in hosts]
    alike: dict[tuple[Amounts, bool], list[Instance]] = {}
    for guest in (each for each in guests if not each.unknown_devices):
        may_be_live = not live.own_obstacles(guest, source)
        alike.setdefault((dimensions.demand(guest), may_be_live), []).append(guest)
    groups = {
        _group(demand, instances, may_be_live, hosts, capacities, len(guests)): instances
        for (demand, may_be_live), instances in alike.items()
    }
    solution = _solve(list(groups), capacities, len(guests), steps)
    destinations = {
        guest.id: hosts[host]
        for group, instances in groups.items()
        for guest, host in zip(instances, solution.assignment[group], strict=False)
    }
    missing: tuple[Shortfall, ...] = ()
    if len(destinations) < len(guests) and not solution.undecided:
        missing = shortfalls.find(guests, destinations.keys(), dimensions, capacities)
    undecided = solution.undecided and not any(guest.unknown_devices for guest in guests)
    return Drain(
        source.name,
        moves=tuple(_move(each, source, destinations.get(each.id), undecided) for each in guests),
        undecided=undecided,
        shortfalls=missing,
        left_out=dict(left_out),
        notes=tuple(_notes(guests, hosts, destinations.values(), solution)),
    )


def _destinations(
    source: FleetHost, fleet: Iterable[FleetHost]
) -> tuple[list[FleetHost], Counter[str]]:
    """Return the candidate hosts, and a count of the others by reason.

    Those with the most free memory come first, and those that do not publish it come last.
    """
    hosts, left_out = [], Counter[str]()
    for host in fleet:
        if host.name == source.name:
            continue
        if reason := host.unavailable or _mismatch(source, host):
            left_out[reason] += 1
        else:
            hosts.append(host)
    hosts.sort(key=lambda h: (h.free_memory_mib is None, -(h.free_memory_mib or 0), h.name))
    return hosts, left_out


def _mismatch(source: FleetHost, host: FleetHost) -> str | None:
    if host.zone != source.zone:
        return "in another zone"
    if host.backend is None:
        return "of an unknown backend"
    return "on another backend" if host.backend != source.backend else None


def _group(
    demand: Amounts,
    instances: Sequence[Instance],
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
            is_live = may_be_live and not any(live.destination_obstacles(instances[0], host))
            is_live_on[key] = is_live
        if is_live:
            live_hosts.append(index)
        elif len(cold_hosts) < enough:
            cold_hosts.append(index)
        if len(live_hosts if may_be_live else cold_hosts) == enough:
            break
    cold = () if len(live_hosts) == enough else tuple(cold_hosts)
    return Group(demand, len(instances), tuple(live_hosts), cold)


def _has(free: Amounts, wanted: Sequence[tuple[int, float]]) -> bool:
    for index, want in wanted:  # noqa: SIM110 - any() is three times slower, on every host
        if free[index] < want:
            return False
    return True


def _solve(
    groups: Sequence[Group], capacities: Sequence[Capacity], guests: int, steps: int
) -> _Solution:
    """Place all groups. Those with a candidate host for every guest of the drain go last."""
    easy = [group for group in groups if len(group.live or group.cold) == guests]
    components = list(_components([group for group in groups if group not in easy], capacities))
    assignment: Assignment = {}
    left, impossible, best = list(capacities), False, True
    for number, component in enumerate(sorted(components, key=len)):
        share = steps // (len(components) - number)
        budget = Budget(share // 2)
        found = Search(component, capacities, budget).run()
        budget.steps = max(0, budget.steps) + share // 2
        impossible |= found.assignment is None and found.exhaustive
        best &= found.exhaustive
        # A depth-first search seldom undoes an early mistake in time, but random restarts do.
        tries = Budget(min(budget.steps, _STEPS_IF_IMPOSSIBLE)) if impossible else budget
        chosen = found.assignment or greedy.most_placed(component, capacities, tries)
        steps -= share - max(0, budget.steps)
        assignment |= chosen
        for group, hosts in chosen.items():
            for host in hosts:
                left[host] = left[host].take(group.demand) or left[host]
    assignment |= greedy.first_fit(hardest_first(easy), left)
    complete = all(len(assignment[group]) == group.size for group in groups)
    return _Solution(assignment, complete, not (complete or impossible), best)


def _components(groups: Sequence[Group], capacities: Sequence[Capacity]) -> Iterator[list[Group]]:
    """Split the groups into sets that share no resource, and so can be searched separately."""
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
            joined, wanted = others + joined, wanted | theirs
        components.append((joined, wanted))
    return (joined for joined, _ in components)


def _move(
    guest: Instance, source: FleetHost, destination: FleetHost | None, undecided: bool
) -> InstanceMove:
    obstacles = live.own_obstacles(guest, source)
    if destination and not obstacles:
        obstacles = list(live.destination_obstacles(guest, destination))
    held = Counter(shortfalls.label(need) for need in guest.needs)
    holding = ", ".join(f"{count}x {label}" for label, count in held.items())
    nothing = "an mdev of an unknown type" if guest.unknown_devices else "no GPU"
    reasons = [f"It holds {holding or nothing}."]
    if obstacles:
        opening = "It cannot move live, and needs a stop and start" if guest.running else "Not live"
        reasons.append(f"{opening}: {'; '.join(obstacles)}.")
    elif guest.needs and destination:
        reasons.append("Both hosts have that device, and versions that can move it live.")
    if guest.unknown_devices:
        reasons.append("Its mdev's type is unknown, so no destination can be found.")
    elif destination is None:
        reasons.append("The search ended undecided." if undecided else "No host has room for it.")
    elif guest.other_devices:
        reasons.append(f"Whether {destination.name} has its other devices was not checked.")
    if destination and not obstacles and _has_older_hypervisor(destination, source):
        reasons.append(f"Nova may refuse {destination.name}, whose hypervisor is older.")
    strategy: Strategy = "cold" if obstacles else "live"
    name = destination.name if destination else None
    return InstanceMove(guest.id, guest.name, guest.running, strategy, name, reasons)


def _has_older_hypervisor(host: FleetHost, source: FleetHost) -> bool:
    theirs, ours = host.versions.qemu, source.versions.qemu
    return bool(theirs and ours and versions.is_older(theirs, ours))


def _notes(
    guests: Sequence[Instance],
    hosts: Sequence[FleetHost],
    chosen: Iterable[FleetHost],
    solution: _Solution,
) -> Iterator[str]:
    if unsized := sorted({h.name for h in chosen if None in (h.free_vcpus, h.free_memory_mib)}):
        yield f"vCPUs and memory were not checked on {listed(unsized)}: no capacity is given."
    silent = [host.name for host in hosts if host.cards is None or not host.guests_known]
    if silent and any(guest.needs for guest in guests):
        yield (
            f"{counted(len(silent), 'host')} got no guest with a GPU, since their free GPUs are "
            f"unknown: {listed(sorted(silent))}."
        )
    if solution.undecided:
        yield "The search reached its limit. A plan may exist, and none was found."
    elif solution.complete and not solution.best:
        yield "The search reached its limit, so a plan with more live moves may exist."
