"""Counts the fleet's GPUs and vGPU slots: free, used and fenced."""

from collections import Counter
from collections.abc import Iterable

from node_agent.features.fleet import model
from node_agent.features.fleet.model import Card, FleetHost
from node_agent.model.plain_json import Json

GPU_COUNTS = ("total", "free", "used", "fenced", "unoffered", "unknown")
SLOT_COUNTS = ("free", "used", "fenced")


def count(fleet: Iterable[FleetHost]) -> Json:
    models: dict[str, Counter[str]] = {}
    hosts: list[Json] = []
    unknown, unhealthy, drift = [], Counter[str](), []
    for host in sorted(fleet, key=lambda each: each.name):
        if host.cards is None:
            unknown.append(host.name)
        if host.layout_drift:
            reason, message = host.layout_drift
            drift.append({"host": host.name, "reason": reason, "message": message})
        on_host: dict[str, Counter[str]] = {}
        for card in host.cards or ():
            if card.unhealthy:
                unhealthy[host.name] += 1
            tally = _tally(card, host.guests_known)
            for totals in (on_host, models):
                totals.setdefault(card.model, Counter()).update(tally)
        hosts += (
            {"host": host.name, "zone": host.zone, "unavailable": host.unavailable}
            | _row(model, tally)
            for model, tally in sorted(on_host.items())
        )
    return {
        "models": [_row(model, tally) for model, tally in sorted(models.items())],
        "hosts": hosts,
        "unknownHosts": unknown,
        "unhealthyButSchedulable": dict(unhealthy),
        "layoutDrift": drift,
    }


def _tally(card: Card, guests_known: bool) -> Counter[str]:
    """Count a card in one state: fenced comes before used, and a partly used card is used."""
    if card.fenced:
        state = "fenced"
    elif card.unknown or not (guests_known or card.in_plugin):
        state = "unknown"
    else:
        state = "used" if card.held else "free" if card.slots or card.in_plugin else "unoffered"
    shared = [slots for slots in card.slots if slots.kind.form != model.WHOLE]
    creatable = {slots.kind.type: slots.free - slots.idle for slots in shared}
    free = sum(slots.free for slots in shared)
    if card.layouts:  # The card can take on only one of them.
        competing = [[creatable.get(name, 0) for name in each.types] for each in card.layouts]
        best = max(min(sum(n), each.limit) for n, each in zip(competing, card.layouts, strict=True))
        free += best - sum(map(sum, competing))
    used = sum(slots.used for slots in shared)
    slots_state = "slots fenced" if card.fenced else "slots free"
    return Counter({"total": 1, state: 1, "slots used": used, slots_state: free})


def _row(model: str, tally: Counter[str]) -> Json:
    return {
        "model": model,
        "gpus": {name: tally[name] for name in GPU_COUNTS},
        "vgpuSlots": {name: tally[f"slots {name}"] for name in SLOT_COUNTS},
    }
