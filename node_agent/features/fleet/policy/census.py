"""The fleet's GPUs and vGPU slots: free, used and fenced."""

from collections import Counter
from collections.abc import Iterable

from node_agent.features.fleet import model
from node_agent.features.fleet.model import Member, Stock
from node_agent.model.plain_json import Json

GPU_COUNTS = ("total", "free", "used", "fenced", "unoffered", "unknown")
SLOT_COUNTS = ("free", "used", "fenced")


def count(members: Iterable[Member]) -> Json:
    models: dict[str, Counter[str]] = {}
    hosts: list[Json] = []
    unknown, unhealthy = [], Counter[str]()
    for member in sorted(members, key=lambda each: each.name):
        if member.cards is None:
            unknown.append(member.name)
        on_host: dict[str, Counter[str]] = {}
        for card in member.cards or ():
            if card.unhealthy:
                unhealthy[member.name] += 1
            tally = _tally(card, member.guests_known)
            for totals in (on_host, models):
                totals.setdefault(card.model, Counter()).update(tally)
        hosts += (
            {"host": member.name, "zone": member.zone, "unavailable": member.unavailable}
            | _row(model, tally)
            for model, tally in sorted(on_host.items())
        )
    return {
        "models": [_row(model, tally) for model, tally in sorted(models.items())],
        "hosts": hosts,
        "unknownHosts": unknown,
        "unhealthyButSchedulable": dict(unhealthy),
    }


def _tally(card: Stock, guests_known: bool) -> Counter[str]:
    """Each card counts once: fenced before used, and used if anyone has any part of it."""
    if card.fenced:
        standing = "fenced"
    elif card.unknown or not (guests_known or card.in_plugin):
        standing = "unknown"
    else:
        standing = "used" if card.held else "free" if card.slots or card.in_plugin else "unoffered"
    shared = [slots for slots in card.slots if slots.kind.form != model.WHOLE]
    creatable = {slots.kind.type: slots.free - slots.idle for slots in shared}
    free = sum(slots.free for slots in shared)
    if card.layouts:  # Only one of them can be had.
        competing = [[creatable.get(name, 0) for name in each.types] for each in card.layouts]
        best = max(min(sum(n), each.room) for n, each in zip(competing, card.layouts, strict=True))
        free += best - sum(map(sum, competing))
    used = sum(slots.used for slots in shared)
    slots_standing = "slots fenced" if card.fenced else "slots free"
    return Counter({"total": 1, standing: 1, "slots used": used, slots_standing: free})


def _row(model: str, tally: Counter[str]) -> Json:
    return {
        "model": model,
        "gpus": {name: tally[name] for name in GPU_COUNTS},
        "vgpuSlots": {name: tally[f"slots {name}"] for name in SLOT_COUNTS},
    }
