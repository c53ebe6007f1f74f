"""Counts the fleet's GPUs and vGPU slots: what can be sold now, and why the rest cannot."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from node_agent.features.fleet import model
from node_agent.features.fleet.model import Card, FleetHost, Slots
from node_agent.model.plain_json import Json

GPU_COUNTS = ("total", "free", "used", "fenced", "unavailable", "unoffered", "unknown")
MAIN_COUNTS = ("free", "used", "fenced")
TYPE_COUNTS = (*MAIN_COUNTS, "unavailable")

_FENCES = {
    "fault": "faulty",
    "command": "fenced by hand",
    "annotation": "fenced by hand",
    "finding": "no guest could start on it",
    "reset": "being reset",
    "cleaning": "waiting to be cleaned",
    "layout": "waiting to be reshaped",
    "vfio": "changing its driver",
    "onboarding": "still onboarding",
}


@dataclass(frozen=True, slots=True)
class Selection:
    """The filters of `fleet`. Each that is not empty must match, whatever the case."""

    zones: Collection[str] = ()
    models: Collection[str] = ()
    types: Collection[str] = ()

    def of(self, host: FleetHost) -> FleetHost | None:
        """Return the host with only the cards and slots that match, or None if nothing does."""
        if self.zones and not _is_among(self.zones, host.zone):
            return None
        if not (self.models or self.types):
            return host
        cards = [card for card in host.cards or () if self.has_model(card)]
        if self.types:
            narrowed = (replace(c, slots=tuple(filter(self._has_type, c.slots))) for c in cards)
            cards = [card for card in narrowed if card.slots]
        return replace(host, cards=tuple(cards)) if cards else None

    def has_model(self, card: Card) -> bool:
        """Match whole words, so that A10 does not find an A100."""
        name = f" {card.model} {card.id} ".casefold()
        return not self.models or any(f" {each.casefold()} " in name for each in self.models)

    def _has_type(self, slots: Slots) -> bool:
        label = slots.offer.label or ""
        names = (slots.kind.type, label, label.rpartition(" ")[2], label.rpartition("-")[2])
        return slots.kind.form != model.WHOLE and _is_among(self.types, *names)


@dataclass(slots=True)
class _Tally:
    """The counts of some cards of one model."""

    gpus: Counter[str] = field(default_factory=Counter)
    why_not: Counter[str] = field(default_factory=Counter)
    types: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    labels: dict[str, str] = field(default_factory=dict)

    def add(self, card: Card, host: FleetHost) -> None:
        state, why = state_of(card, host)
        self.gpus.update(("total", state))
        self.why_not.update(filter(None, [why]))
        closed = host.unavailable or card.unknown or card.fenced_by
        rest = "fenced" if card.fenced else "unavailable" if closed else "free"
        shared = [slots for slots in card.slots if slots.kind.form != model.WHOLE]
        for slots in shared:
            name = slots.kind.type or "VF"
            self.types[name].update({"used": slots.used, rest: slots.free})
            self.types[name]["unavailable"] += slots.reserved
            if slots.offer.label:
                self.labels[name] = slots.offer.label

    def row(self, name: str) -> Json:
        return {
            "model": name,
            "gpus": {each: self.gpus[each] for each in GPU_COUNTS},
            "whyNot": dict(self.why_not.most_common()),
            "vgpuTypes": [
                {"type": kind, "label": self.labels.get(kind)} | {n: found[n] for n in TYPE_COUNTS}
                for kind, found in sorted(self.types.items())
            ],
        }


def count(fleet: Iterable[FleetHost]) -> Json:
    models, zones = defaultdict[str, _Tally](_Tally), defaultdict[tuple[str, str], _Tally](_Tally)
    hosts: list[Json] = []
    unknown, unhealthy, drift = [], Counter[str](), []
    for host in sorted(fleet, key=lambda each: each.name):
        if host.cards is None:
            unknown.append(host.name)
        if host.layout_drift:
            reason, message = host.layout_drift
            drift.append({"host": host.name, "reason": reason, "message": message})
        on_host = defaultdict[str, _Tally](_Tally)
        for card in host.cards or ():
            unhealthy.update([host.name] if card.unhealthy else ())
            for tally in (
                on_host[card.model],
                models[card.model],
                zones[host.zone or "", card.model],
            ):
                tally.add(card, host)
        place = {"host": host.name, "zone": host.zone, "unavailable": host.unavailable}
        hosts += (place | row for row in _rows(on_host))
    return {
        "models": list(_rows(models)),
        "zones": [{"zone": key[0] or None} | zones[key].row(key[1]) for key in sorted(zones)],
        "hosts": hosts,
        "unknownHosts": unknown,
        "unhealthyButSchedulable": dict(unhealthy),
        "layoutDrift": drift,
    }


def with_shared_labels(hosts: Mapping[str, FleetHost]) -> dict[str, FleetHost]:
    """Give a vGPU type whose name its host has never seen the name that another host knows."""
    cards = {id(card): card for host in hosts.values() for card in host.cards or ()}
    offers = [slots for card in cards.values() for slots in card.slots]
    labels = {slots.kind: slots.offer.label for slots in offers if slots.offer.label}

    def labelled(slots: Slots) -> Slots:
        label = slots.offer.label or labels.get(slots.kind)
        return replace(slots, offer=slots.offer._replace(label=label))

    mended = {
        key: replace(card, slots=tuple(map(labelled, card.slots)))
        for key, card in cards.items()
        if any(not slots.offer.label and slots.kind in labels for slots in card.slots)
    }
    return {
        name: replace(host, cards=tuple(mended.get(id(card), card) for card in host.cards))
        if mended and host.cards
        else host
        for name, host in hosts.items()
    }


def of_host(host: FleetHost) -> dict[str, int]:
    """Return the numbers for a Hypervisor's printer columns."""
    states = Counter(state_of(card, host)[0] for card in host.cards or ())
    return {each: states[each] for each in MAIN_COUNTS}


def why_not_free(cards: Iterable[Card], host: FleetHost) -> Counter[str]:
    return Counter(state_of(card, host)[1] or "in use" for card in cards)


def _rows(tallies: dict[str, _Tally]) -> Iterator[Json]:
    return (tallies[name].row(name) for name in sorted(tallies))


def state_of(card: Card, host: FleetHost) -> tuple[str, str | None]:
    """Return the one state in which a card counts, and why, if it is neither free nor used."""
    if card.fenced:
        return "fenced", next(
            (why for by, why in _FENCES.items() if by in card.fenced_by), "fenced"
        )
    if card.unknown or not (host.guests_known or card.in_plugin):
        return "unknown", "its use is unknown"
    if card.held:
        return "used", None
    if card.fenced_by:
        return "unavailable", "unfit, and still schedulable"
    if host.unavailable:
        return "unavailable", f"its host is {host.unavailable}"
    if card.in_plugin or any(each.free for each in card.slots):
        return "free", None
    if any(each.reserved for each in card.slots):
        return "unavailable", "reserved in Placement"
    return "unoffered", "not offered"


def _is_among(wanted: Collection[str], *names: str | None) -> bool:
    return any(each.casefold() == name.casefold() for each in wanted for name in names if name)
