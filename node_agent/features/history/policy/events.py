"""Turns the difference between two scans of a slot into events, and bounds their number."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from node_agent.features.history.model import Event, Identity, Kind, SlotLog, Standing
from node_agent.model.gpu import Health
from node_agent.model.health import BY_FAULT
from node_agent.model.history import Card
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import TaskEvent, TaskStage
from node_agent.model.text import one_line, slug
from node_agent.model.usage import Holder, HolderKind, Holding, Topic
from node_agent.policy import memo
from node_agent.policy.health import assess
from node_agent.policy.health.identity import port_path

EVENTS_OF_A_KIND = 200
BYTES_OF_A_KIND = 96 << 10

_OVERHEAD_BYTES = 300
_KERNEL_LINES = 5
_LINE_CHARACTERS = 400
_MOST_LINES = 60
_TOPICS = {
    HolderKind.GUEST: Topic.GUESTS,
    HolderKind.POD: Topic.PODS,
    HolderKind.ALLOCATION: Topic.ALLOCATIONS,
}


@memo.per_card
def slot_of(card: Card) -> str:
    """Name the card's place by its way from the root bus, which renumbered buses do not change."""
    way = port_path(card.upstream) or (f"pci{card.address.domain:04x}:{card.address.bus:02x}",)
    return slug(*way, str(card.address).rpartition(":")[2])


def identity_of(card: Card) -> Identity:
    return Identity(card.tag or "", f"{card.vendor} {card.model}", card.serial)


def standing(
    card: Card, holdings: Sequence[Holding], snapshot: Snapshot, before: Standing | None
) -> Standing:
    """Return the card's state. Holders of a kind that is unknown now stay as they were."""
    unknown = tuple(kind for kind, topic in _TOPICS.items() if topic in snapshot.usage.unknown)
    holders = tuple(held.holder for held in holdings if held.card == card.address)
    return _standing(card, holders, unknown, before)


@memo.per_card
def _standing(
    card: Card, found: Sequence[Holder], unknown: tuple[HolderKind, ...], before: Standing | None
) -> Standing:
    # A task that goes well has an event of its own, and its short fence would add two more.
    fences = {source: fence.reason for source, fence in card.fences.items()}
    fences |= {s: task.reason for s, task in card.tasks.items() if task.stage is TaskStage.FAILED}
    if card.hold and card.hold.enforced:
        fences[BY_FAULT] = card.hold.reason
    is_same = before and before.card.is_same(identity_of(card))
    earlier = before.holders if before and is_same else {}
    holders = {key: name for key, name in earlier.items() if key.startswith(unknown)}
    for each in (holder for holder in found if holder.kind in _TOPICS):
        name = each.name if each.name == each.id else f"{each.name} ({each.id})"
        holders[one_line(f"{each.kind} {each.id}", 100)] = one_line(name, 160)
    return Standing(
        card.address,
        identity_of(card),
        {fault.reason: fault.health.value for fault in card.faults},
        fences,
        holders,
    )


def advanced(log: SlotLog, card: Card, new: Standing, snapshot: Snapshot, now: float) -> SlotLog:
    """Return the log with the card's new state, and an event for each change."""
    old, events = log.standing, []
    if old is None or not old.card.is_same(new.card):
        serial = f" with the serial number {new.card.serial}" if new.card.serial else ""
        how = f"has replaced the {old.card.model}" if old else "is first seen"
        message = f"The {new.card.model}{serial} {how} in this slot."
        events.append(Event(now, new.address, new.card, Kind.CARD, message))
        old = Standing(new.address, new.card)
    event = Event(now, new.address, new.card, Kind.CARD, "")
    if old.address != new.address:
        events.append(replace(event, message=f"Its address was {old.address} before."))
    lines = _new_kernel_lines(log, card, snapshot)
    for fault in (each for each in card.faults if old.faults.get(each.reason) != each.health):
        message = f"{fault.health}, {fault.reason}: {fault.message.rstrip('.')}."
        is_breakdown = fault.health is Health.UNHEALTHY
        events.append(Event(now, new.address, new.card, Kind.FAULT, message, lines, is_breakdown))
        lines = ()
    events += (replace(event, kind=kind, message=text) for kind, text in _changes(old, new))
    return with_events(replace(log, standing=new), events)


def starts_fault(event: Event) -> bool:
    """Whether the event says that a card has become Unhealthy or Degraded."""
    is_degraded = event.kind == Kind.FAULT and event.message.startswith(f"{Health.DEGRADED},")
    return event.is_breakdown or is_degraded


def of_task(card: Card, event: TaskEvent, now: float) -> Event:
    lines = tuple(one_line(line, _LINE_CHARACTERS) for line in event.lines[:_MOST_LINES])
    message = one_line(event.message, 1000)
    return Event(now, card.address, identity_of(card), event.kind, message, lines)


def emptied(log: SlotLog, now: float) -> SlotLog:
    """Return the log of a slot whose card has moved or was forgotten."""
    if (old := log.standing) is None:
        return log
    event = Event(
        now, old.address, old.card, Kind.CARD, f"The {old.card.model} has left this slot."
    )
    return with_events(replace(log, standing=None), [event])


def with_events(log: SlotLog, new: Sequence[Event]) -> SlotLog:
    """Append the events, and drop the oldest of a kind that has too many."""
    kept, counts, sizes = [], Counter[str](), Counter[str]()
    for event in reversed((*log.events, *new)):
        counts[event.kind] += 1
        sizes[event.kind] += _OVERHEAD_BYTES + len("".join((event.message, *event.lines)).encode())
        if counts[event.kind] <= EVENTS_OF_A_KIND and sizes[event.kind] <= BYTES_OF_A_KIND:
            kept.append(event)
    return replace(log, events=tuple(reversed(kept)))


def _changes(old: Standing, new: Standing) -> Iterator[tuple[Kind, str]]:
    for reason in sorted(old.faults.keys() - new.faults.keys()):
        yield Kind.FAULT, f"{reason} has ended."
    for key in sorted(old.holders.keys() - new.holders.keys()):
        yield Kind.USE, f"The {_holder(key, old)} has let go of it."
    for key in sorted(new.holders.keys() - old.holders.keys()):
        yield Kind.USE, f"The {_holder(key, new)} has it."
    for source, reason in sorted(new.fences.items() - old.fences.items()):
        yield Kind.FENCE, f"The {source} fence is set: {reason.rstrip('.')}."
    for source in sorted(old.fences.keys() - new.fences.keys()):
        yield Kind.FENCE, f"The {source} fence is lifted."


def _holder(key: str, state: Standing) -> str:
    kind = key.partition(" ")[0]
    return f"{kind}{' of' if kind == HolderKind.ALLOCATION else ''} {state.holders[key]}"


def _new_kernel_lines(log: SlotLog, card: Card, snapshot: Snapshot) -> tuple[str, ...]:
    reading = snapshot.host.signals.log
    gpu = next((each for each in snapshot.host.gpus if each.address == card.address), None)
    known = {line for event in log.events if event.kind == Kind.FAULT for line in event.lines}
    return tuple(
        entry.line
        for entry in (reading.entries if reading else ())
        if entry.device and entry.line not in known and assess.concerns(entry, card, gpu)
    )[-_KERNEL_LINES:]
