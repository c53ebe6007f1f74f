"""Plans a drain: a strategy and a destination for every guest, or what is short."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from node_agent.features.fleet.model import COLD, LIVE, Drain, Member, Move, Shortfall, Tenant
from node_agent.features.fleet.policy import greedy, live, shortfalls
from node_agent.features.fleet.policy.room import SIZES, Amounts, Measure, Room
from node_agent.features.fleet.policy.search import Budget, Party, Places, Search, hardest_first
from node_agent.model.text import counted, listed
from node_agent.policy import versions

STEPS = 300_000
_STEPS_WITHOUT_HOPE = 20_000


@dataclass(frozen=True, slots=True)
class _Solution:
    places: Places
    undecided: bool
    best: bool


def plan(
    source: Member, guests: Sequence[Tenant], fleet: Iterable[Member], steps: int = STEPS
) -> Drain:
    hosts, left_out = _destinations(source, fleet)
    measure = Measure(guests)
    rooms = [measure.room(host) for host in hosts]
    groups: dict[tuple[Amounts, bool], list[Tenant]] = {}
    for guest in (each for each in guests if not each.unknown_devices):
        may_be_live = not live.own_obstacles(guest, source)
        groups.setdefault((measure.demand(guest), may_be_live), []).append(guest)
    parties = {
        _party(demand, members, may_be_live, hosts, rooms, len(guests)): members
        for (demand, may_be_live), members in groups.items()
    }
    solution = _solve(list(parties), rooms, len(guests), steps)
    destinations = {
        guest.id: hosts[host]
        for party, members in parties.items()
        for guest, host in zip(members, solution.places[party], strict=False)
    }
    missing: tuple[Shortfall, ...] = ()
    if len(destinations) < len(guests) and not solution.undecided:
        missing = shortfalls.find(guests, destinations.keys(), measure, rooms)
    undecided = solution.undecided and not any(guest.unknown_devices for guest in guests)
    return Drain(
        source.name,
        moves=tuple(_move(each, source, destinations.get(each.id), undecided) for each in guests),
        undecided=undecided,
        shortfalls=missing,
        left_out=dict(left_out),
        notes=tuple(_notes(guests, hosts, destinations.values(), solution)),
    )


def _destinations(source: Member, fleet: Iterable[Member]) -> tuple[list[Member], Counter[str]]:
    """The roomiest first, and last those that do not say."""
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


def _mismatch(source: Member, host: Member) -> str | None:
    if host.zone != source.zone:
        return "in another zone"
    if host.backend is None:
        return "of an unknown backend"
    return "on another backend" if host.backend != source.backend else None


def _party(
    demand: Amounts,
    members: Sequence[Tenant],
    may_be_live: bool,
    hosts: Sequence[Member],
    rooms: Sequence[Room],
    enough: int,
) -> Party:
    """As many candidates as there are guests are enough: the others cannot touch them all."""
    alive: list[int] = []
    cold: list[int] = []
    verdicts: dict[tuple[int, int], bool] = {}
    wanted = [(index, want) for index, want in enumerate(demand) if want][::-1]
    for index, (host, room) in enumerate(zip(hosts, rooms, strict=True)):
        if room.undecided:
            if not room.take(demand):
                continue
        elif not _has(room.free, wanted):
            continue
        key = id(host.versions), id(host.cards)
        if (is_live := verdicts.get(key)) is None:
            is_live = may_be_live and not any(live.destination_obstacles(members[0], host))
            verdicts[key] = is_live
        if is_live:
            alive.append(index)
        elif len(cold) < enough:
            cold.append(index)
        if len(alive if may_be_live else cold) == enough:
            return Party(demand, len(members), tuple(alive), () if may_be_live else tuple(cold))
    return Party(demand, len(members), tuple(alive), tuple(cold))


def _has(free: Amounts, wanted: Sequence[tuple[int, float]]) -> bool:
    for index, want in wanted:  # noqa: SIM110 - a generator takes thrice as long, for every host
        if free[index] < want:
            return False
    return True


def _solve(parties: Sequence[Party], rooms: Sequence[Room], guests: int, steps: int) -> _Solution:
    """Parties that have a host to spare for every guest wait until the others are placed."""
    easy = [
        party
        for party in parties
        if guests in (len(party.live), not party.live and len(party.cold))
    ]
    contests = list(_contests([party for party in parties if party not in easy], rooms))
    places: Places = {}
    left, refuted, best = list(rooms), False, True
    for number, contest in enumerate(sorted(contests, key=len)):
        share = steps // (len(contests) - number)
        budget = Budget(share // 2)
        found = Search(contest, rooms, budget).run()
        budget.steps = max(0, budget.steps) + share // 2
        refuted |= found.places is None and found.exhaustive
        best &= found.exhaustive
        # A search that has gone wrong early seldom gets back there. Fresh starts do.
        tries = Budget(min(budget.steps, _STEPS_WITHOUT_HOPE)) if refuted else budget
        chosen = found.places or greedy.most_placed(contest, rooms, tries)
        steps -= share - max(0, budget.steps)
        places |= chosen
        for party, hosts in chosen.items():
            for host in hosts:
                left[host] = left[host].take(party.demand) or left[host]
    places |= greedy.first_fit(hardest_first(easy), left)
    complete = all(len(places[party]) == party.size for party in parties)
    return _Solution(places, not (complete or refuted), best)


def _contests(parties: Sequence[Party], rooms: Sequence[Room]) -> Iterator[list[Party]]:
    """Groups that have no bearing on each other, and so can be searched one by one."""
    groups: list[tuple[list[Party], set[tuple[int, int]]]] = []
    for party in parties:
        members = [party]
        claims = {
            (host, SIZES if index >= SIZES and rooms[host].undecided else index)
            for host in (*party.live, *party.cold)
            for index, want in enumerate(party.demand)
            if want and rooms[host].free[index] != math.inf
        }
        for rivals, theirs in [group for group in groups if not claims.isdisjoint(group[1])]:
            groups.remove((rivals, theirs))
            members, claims = rivals + members, claims | theirs
        groups.append((members, claims))
    return (members for members, _ in groups)


def _move(guest: Tenant, source: Member, destination: Member | None, undecided: bool) -> Move:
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
        reasons.append("Both hosts have that device, and the versions to move it live.")
    if guest.unknown_devices:
        reasons.append("No host can be said to have a device like it.")
    elif destination is None:
        reasons.append("The search ended undecided." if undecided else "No host has room for it.")
    elif guest.other_devices:
        reasons.append(f"Whether {destination.name} has its other devices was not checked.")
    if destination and not obstacles and _has_older_hypervisor(destination, source):
        reasons.append(f"Nova may refuse {destination.name}, whose hypervisor is older.")
    strategy = COLD if obstacles else LIVE
    return Move(guest, strategy, destination.name if destination else None, tuple(reasons))


def _has_older_hypervisor(host: Member, source: Member) -> bool:
    theirs, ours = host.versions.qemu, source.versions.qemu
    return bool(theirs and ours and versions.is_older(theirs, ours))


def _notes(
    guests: Sequence[Tenant], hosts: Sequence[Member], chosen: Iterable[Member], solution: _Solution
) -> Iterator[str]:
    if unsized := sorted({h.name for h in chosen if None in (h.free_vcpus, h.free_memory_mib)}):
        yield f"vCPUs and memory were not checked on {listed(unsized)}: no capacity is given."
    silent = [host.name for host in hosts if host.cards is None or not host.guests_known]
    if silent and any(guest.needs for guest in guests):
        yield (
            f"{counted(len(silent), 'host')} took no guest with a GPU, since what is free there is "
            f"unknown: {listed(sorted(silent))}."
        )
    if solution.undecided:
        yield "The search reached its limit. A plan may exist, and none was found."
    elif not solution.best and all(len(at) == party.size for party, at in solution.places.items()):
        yield "The search reached its limit, so a plan with more live moves may exist."
