"""Says what a drain that cannot be planned is short of, and by how much."""

import math
from collections.abc import Iterator, Sequence

from node_agent.features.fleet import model
from node_agent.features.fleet.model import Instance, Need, Shortfall
from node_agent.features.fleet.policy import cards
from node_agent.features.fleet.policy.capacity import FIRST_KIND, Capacity, Dimensions
from node_agent.model.text import counted, listed


def label(need: Need) -> str:
    return {
        model.WHOLE: f"{need.model} of {need.kind.type}" if need.kind.type else need.model,
        model.MDEV: f"{need.model} vGPU of type {need.kind.type}",
        model.VENDOR_VGPU: f"{need.model} vGPU of type {need.kind.type}",
        model.VF: f"{need.model} VF",
    }.get(need.kind.form, need.model)


def find(
    guests: Sequence[Instance],
    stranded: Sequence[Instance],
    dimensions: Dimensions,
    capacities: Sequence[Capacity],
) -> tuple[Shortfall, ...]:
    labels = {need.kind: label(need) for guest in guests for need in guest.needs}
    names = ["vCPUs", "MiB of memory", *(labels.get(kind, "") for kind in dimensions.kinds)]
    found = [
        Shortfall.of(
            "unknown device",
            len(guest.unknown_devices),
            0,
            f"{guest.name} holds an mdev of an unknown type, so no destination can be found.",
        )
        for guest in stranded
        if guest.unknown_devices
    ]
    stranded = [guest for guest in stranded if not guest.unknown_devices]
    if not capacities:
        found.append(Shortfall.of("hosts", 1, 0, "No other host can be a destination."))
    demands = [dimensions.demand(guest) for guest in guests]
    for index, name in enumerate(names):
        if any(dimensions.demand(guest)[index] for guest in stranded) and (
            capacities or index >= FIRST_KIND
        ):
            wants = [int(demand[index]) for demand in demands if demand[index]]
            found += _of_one_resource(
                name, wants, [capacity.most(index) for capacity in capacities]
            )
    if stranded and not found:
        models = {need.kind.card: need.model for guest in guests for need in guest.needs}
        for kind, needed, free in cards.short(capacities, demands):
            card = dimensions.kinds[kind - FIRST_KIND].card
            name = f"{models.get(card, card)} cards"
            message = (
                f"{name}: {needed} needed, since each carries vGPUs of one size, and {free} free, "
                f"so {needed - free} short."
            )
            found.append(Shortfall.of(name, needed, free, message))
    if stranded and not found:
        found += _of_combination(stranded, guests, dimensions, names)
    return tuple(found)


def _of_one_resource(
    name: str, wants: Sequence[int], supplies: Sequence[float]
) -> Iterator[Shortfall]:
    if math.inf in supplies:
        return
    needed, free = sum(wants), int(sum(supplies))
    if needed > free:
        message = f"{name}: {needed} needed and {free} free, so {needed - free} short."
        yield Shortfall.of(name, needed, free, message)
        return
    for size in sorted(set(wants), reverse=True):
        needed, free = sum(want >= size for want in wants), int(sum(n // size for n in supplies))
        if needed > free:
            message = (
                f"{name}: {counted(needed, 'guest')} with {size} or more on one host, and places "
                f"for {free}, so {needed - free} short. The most on a host is {max(supplies):.0f}."
            )
            yield Shortfall.of(f"places for {size} {name}", needed, free, message)
            return


def _of_combination(
    stranded: Sequence[Instance],
    guests: Sequence[Instance],
    dimensions: Dimensions,
    names: Sequence[str],
) -> Iterator[Shortfall]:
    totals = map(sum, zip(*map(dimensions.demand, stranded), strict=True))
    wanted = ", ".join(f"{n:.0f} {name}" for n, name in zip(totals, names, strict=True) if n)
    yield Shortfall.of(
        "places",
        len(guests),
        len(guests) - len(stranded),
        "There is enough of each resource, but not together on the same hosts and cards. The plan "
        f"shown is short of {counted(len(stranded), 'place')}, for "
        f"{listed(guest.name for guest in stranded)}: {wanted}.",
    )
