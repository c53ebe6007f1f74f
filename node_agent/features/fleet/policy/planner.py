"""Plans a drain: a strategy and a destination for every guest, or what is short."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from node_agent.features.fleet.model import (
    SILENT,
    Drain,
    FleetHost,
    Instance,
    InstanceMove,
    Strategy,
)
from node_agent.features.fleet.policy import live, packing, shortfalls
from node_agent.features.fleet.policy.capacity import Capacity, Dimensions
from node_agent.features.fleet.policy.packing import Guest, Packing
from node_agent.features.fleet.policy.program import Solve
from node_agent.model.text import counted, listed


def plan(sources: Sequence[FleetHost], fleet: Collection[FleetHost], solve: Solve) -> Drain:
    """Plan for all the sources at once, beside the other hosts that are being drained."""
    names = {each.name for each in sources}
    others = [host for host in fleet if host.name not in names]
    pools = {each.pool: [s for s in sources if s.pool == each.pool] for each in sources}
    drains = [_plan_pool(members, others, solve) for members in pools.values()]
    reasons = (_why_no_destination(host, pools) for host in others)
    silent = [each.name for each in sources if each.unavailable == SILENT]
    notes = (
        [f"The guests of {listed(silent)} may have changed: no agent reports there."]
        if silent
        else []
    )
    return Drain(
        tuple(each.name for each in sources),
        moves=tuple(move for each in drains for move in each.moves),
        undecided=all(each.evictable or each.undecided for each in drains)
        and any(each.undecided for each in drains),
        shortfalls=tuple(short for each in drains for short in each.shortfalls),
        left_out=dict(Counter(filter(None, reasons))),
        notes=(*notes, *(note for each in drains for note in each.notes)),
    )


def guests_of(hosts: Iterable[FleetHost]) -> list[Guest]:
    return [Guest(host, instance) for host in hosts for instance in host.guests or ()]


def _plan_pool(sources: Sequence[FleetHost], others: Sequence[FleetHost], solve: Solve) -> Drain:
    pool = sources[0].pool
    hosts = [host for host in others if not _why_no_destination(host, [pool])]
    # Those with the most free memory come first, and those that do not publish it come last.
    hosts.sort(key=lambda h: (h.free_memory_mib is None, -(h.free_memory_mib or 0), h.name))
    draining = [host for host in others if host.draining and host.pool == pool]
    guests = guests_of(sources)
    theirs = guests_of(draining)
    dimensions = Dimensions([guest.instance for guest in (*guests, *theirs)])
    capacities = [dimensions.capacity(host) for host in hosts]
    found, left = _pack_beside(guests, theirs, hosts, capacities, dimensions, solve)
    chosen = [None if index is None else hosts[index] for index in found.hosts]
    instances = [guest.instance for guest in guests]
    stranded = [each for each, host in zip(instances, chosen, strict=True) if host is None]
    is_short = stranded and not found.undecided
    return Drain(
        tuple(each.name for each in sources),
        moves=tuple(
            _move(guest.instance, guest.source, host, found.undecided)
            for guest, host in zip(guests, chosen, strict=True)
        ),
        undecided=found.undecided,
        shortfalls=shortfalls.find(instances, stranded, dimensions, left) if is_short else (),
        notes=(*_of_other_drains(draining), *_notes(instances, hosts, filter(None, chosen), found)),
    )


def _pack_beside(
    guests: Sequence[Guest],
    theirs: Sequence[Guest],
    hosts: Sequence[FleetHost],
    capacities: Sequence[Capacity],
    dimensions: Dimensions,
    solve: Solve,
) -> tuple[Packing, Sequence[Capacity]]:
    """Place the guests, and leave room for `theirs`. Return also the room that they had.

    One of theirs that has nowhere to go anyway takes no room, and so does not stop this drain.
    """
    if not theirs:
        return packing.pack(guests, hosts, capacities, dimensions, solve), capacities
    first = packing.pack(theirs, hosts, capacities, dimensions, solve)
    left = packing.after(first, theirs, capacities, dimensions)
    beside = packing.pack(guests, hosts, left, dimensions, solve)
    if beside.complete:
        return beside, left
    placed = [guest for guest, host in zip(theirs, first.hosts, strict=True) if host is not None]
    together = packing.pack([*guests, *placed], hosts, capacities, dimensions, solve)
    if together.complete:
        return Packing(together.hosts[: len(guests)], False, together.best), left
    return Packing(beside.hosts, together.undecided, beside.best), left


def _why_no_destination(host: FleetHost, pools: Collection[tuple[str | None, ...]]) -> str | None:
    if host.unavailable:
        return host.unavailable
    if all(host.zone != zone for zone, _ in pools):
        return "in another zone"
    if host.backend is None:
        return "of an unknown backend"
    return None if host.pool in pools else "on another backend"


def _move(
    guest: Instance, source: FleetHost, destination: FleetHost | None, undecided: bool
) -> InstanceMove:
    obstacles = live.own_obstacles(guest, source)
    if destination and not obstacles:
        obstacles = list(live.destination_obstacles(guest, source, destination))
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
        reasons.append("The solver ended undecided." if undecided else "No host has room for it.")
    elif guest.other_devices:
        reasons.append(f"Whether {destination.name} has its other devices was not checked.")
    if destination and obstacles and _may_claim_another_card(guest, destination):
        reasons.append(
            f"Nova may take another of {destination.name}'s idle one-time-use cards than it has "
            "allocated, and then puts the server in ERROR. Shelve and unshelve it instead."
        )
    strategy: Strategy = "cold" if obstacles else "live"
    name = destination.name if destination else None
    return InstanceMove(guest.id, guest.name, source.name, guest.running, strategy, name, reasons)


def _may_claim_another_card(guest: Instance, host: FleetHost) -> bool:
    """On a cold move, Nova picks among all idle devices, also those that Placement has reserved."""
    slots = [slots for card in host.cards or () for slots in card.slots]
    for kind, needed in Counter(need.kind for need in guest.needs).items():
        alike = [found for found in slots if found.kind == kind]
        idle = sum(found.free + found.reserved for found in alike)
        if idle > needed and any(found.one_time_use for found in alike):
            return True
    return False


def _of_other_drains(draining: Sequence[FleetHost]) -> Iterator[str]:
    if busy := sorted(host.name for host in draining if host.guests):
        guests = counted(sum(len(host.guests or ()) for host in draining), "guest")
        yield f"Room is kept for {guests} of other hosts that are being drained: {listed(busy)}."
    if unknown := sorted(host.name for host in draining if host.guests is None):
        yield f"No room is kept for the drain of {listed(unknown)}, whose guests are unknown."


def _notes(
    guests: Sequence[Instance],
    hosts: Sequence[FleetHost],
    chosen: Iterable[FleetHost],
    found: Packing,
) -> Iterator[str]:
    if unsized := sorted({h.name for h in chosen if None in (h.free_vcpus, h.free_memory_mib)}):
        yield f"vCPUs and memory were not checked on {listed(unsized)}: no capacity is given."
    unknown = [host.name for host in hosts if host.cards is None or not host.guests_known]
    if unknown and any(guest.needs for guest in guests):
        yield (
            f"{counted(len(unknown), 'host')} got no guest with a GPU, since their free GPUs are "
            f"unknown: {listed(sorted(unknown))}."
        )
    if found.undecided:
        yield "The solver reached its limit. A plan may exist, and none was found."
    elif found.complete and not found.best:
        yield "The solver reached its limit, so a plan with more live moves may exist."
