"""Prints one card's facts for a person who has just been paged."""

import itertools
from collections.abc import Iterator

from node_agent.cmd import output
from node_agent.model.text import listed
from node_agent.policy.card_facts import CardFacts

_UNKNOWN = "unknown"
_SAID_ELSEWHERE = ("GPU_UNHEALTHY", "GPU_DEGRADED", "GPU_FENCED", "GPU_STILL_SCHEDULABLE")


def print_card(facts: CardFacts, age: str | None = None) -> None:
    print(f"{facts.pci_address} on {facts.host}: {facts.vendor} {facts.model}\n")
    output.print_fields(
        [*_identity(facts), ("", ""), *_standing(facts), *_guests(facts, bool(age))]
    )
    if facts.history:
        print()
        events = (f"{event['time']} {event['message']}" for event in facts.history)
        output.print_fields(itertools.zip_longest(["History"], events, fillvalue=""))
    notes = []
    if facts.other_cards:
        notes.append(f"That name also fits {listed(facts.other_cards, 16)}.")
    if age:
        notes.append(f"{age} Older events and the tenants' names stay on that host.")
    for note in notes:
        print("", output.wrapped(note), sep="\n")
    print()
    output.print_fields(
        [("Next step:", f"{facts.next_step or _UNKNOWN}. {facts.next_step_message or ''}")]
    )


def _identity(facts: CardFacts) -> Iterator[tuple[str, object]]:
    def told(value: object) -> object:
        return _UNKNOWN if value is None else value

    width = facts.link_width and f"x{facts.link_width} at its widest"
    driver = facts.driver and f"{facts.driver}, version {told(facts.driver_version)}"
    yield "Slot", told(facts.slot)
    yield "Serial", told(facts.serial)
    yield "UUID", told(facts.uuid)
    yield "Driver", driver or "none"
    yield "Firmware", told(facts.firmware_version)
    yield "Link", facts.link or width or _UNKNOWN
    yield "NUMA node", told(facts.numa_node)
    offers = facts.offered_as
    yield "Offered as", _UNKNOWN if offers is None else "; ".join(offers) or "nothing"
    yield "Layout", told(facts.layout)


def _standing(facts: CardFacts) -> Iterator[tuple[str, str]]:
    yield "Health", f"{facts.health}. {facts.health_message or ''}".strip()
    if fence := facts.fence:
        state = "fenced" if fence.effective else "still schedulable, although asked for"
        yield "Fence", f"{state} by {', '.join(fence.sources)} since {fence.since}"
        if not fence.effective:
            yield "", fence.depends_on
        yield "", f"Reason: {fence.reason}"
        yield "", f"It lasts until {fence.until}."
    else:
        yield "Fence", "none" if facts.fences_known else _UNKNOWN
    for finding in facts.findings:
        if finding.code not in _SAID_ELSEWHERE:
            yield "Finding", f"{finding.code}: {finding.message}"


def _guests(facts: CardFacts, is_remote: bool) -> Iterator[tuple[str, str]]:
    for guest in facts.guests:
        state = "running" if guest.running else "shut off"
        yield "Guest", f"{guest.name} ({guest.id}), {state}"
        if is_remote:
            yield "", f"project {guest.project_id or _UNKNOWN}"
        else:
            server = guest.server_name or _UNKNOWN
            flavor = guest.flavor or _UNKNOWN
            project = " ".join(filter(None, (guest.project, guest.project_id))) or _UNKNOWN
            yield "", f"server {server}, flavor {flavor}, project {project}"
    if not facts.guests_known:
        yield (
            "Guests",
            "as last seen, since libvirt is not being read" if facts.guests else _UNKNOWN,
        )
    elif not facts.guests:
        yield "Guests", "none"
    for each in facts.other_holders or ():
        yield "Held by", each
