"""Prints one card's facts for a person who has just been paged."""

from collections.abc import Iterator

from node_agent.cmd import output
from node_agent.model.plain_json import Json
from node_agent.model.text import listed

_UNKNOWN = "unknown"
_SAID_ELSEWHERE = ("GPU_UNHEALTHY", "GPU_DEGRADED", "GPU_FENCED", "GPU_STILL_SCHEDULABLE")


def print_card(facts: Json, age: str | None = None) -> None:
    print(f"{facts['pciAddress']} on {facts['host']}: {facts['vendor']} {facts['model']}\n")
    output.print_fields(
        [*_identity(facts), ("", ""), *_standing(facts), *_guests(facts, bool(age))]
    )
    if facts["history"]:
        print()
        events = (f"{each['time']} {each['message']}" for each in facts["history"])
        output.print_fields(
            ("History" if number == 0 else "", each) for number, each in enumerate(events)
        )
    notes = (
        [f"That name also fits {listed(facts['otherCards'], 16)}."] if facts["otherCards"] else []
    )
    notes += [f"{age} The history and the tenants' names stay on that host."] if age else []
    for note in notes:
        print("", output.wrapped(note), sep="\n")
    print()
    output.print_fields(
        [("Next step:", f"{facts['nextStep'] or _UNKNOWN}. {facts['nextStepMessage'] or ''}")]
    )


def _identity(facts: Json) -> Iterator[tuple[str, object]]:
    def told(name: str) -> object:
        return _UNKNOWN if facts[name] is None else facts[name]

    width = facts["linkWidth"] and f"x{facts['linkWidth']} at its widest"
    driver = facts["driver"] and f"{facts['driver']}, version {told('driverVersion')}"
    yield "Slot", told("slot")
    yield "Serial", told("serial")
    yield "UUID", told("uuid")
    yield "Driver", driver or "none"
    yield "Firmware", told("firmwareVersion")
    yield "Link", facts["link"] or width or _UNKNOWN
    yield "NUMA node", told("numaNode")
    offers = facts["offeredAs"]
    yield "Offered as", _UNKNOWN if offers is None else "; ".join(offers) or "nothing"
    yield "Layout", told("layout")


def _standing(facts: Json) -> Iterator[tuple[str, str]]:
    yield "Health", f"{facts['health']}. {facts['healthMessage'] or ''}".strip()
    if fence := facts["fence"]:
        state = "fenced" if fence["effective"] else "still schedulable, although asked for"
        yield "Fence", f"{state} by {', '.join(fence['sources'])} since {fence['since']}"
        if not fence["effective"]:
            yield "", fence["dependsOn"]
        yield "", f"Reason: {fence['reason']}"
        yield "", f"It lasts until {fence['until']}."
    else:
        yield "Fence", "none" if facts["fencesKnown"] else _UNKNOWN
    for each in (each for each in facts["findings"] if each["code"] not in _SAID_ELSEWHERE):
        yield "Finding", f"{each['code']}: {each['message']}"


def _guests(facts: Json, is_remote: bool) -> Iterator[tuple[str, str]]:
    for guest in facts["guests"]:
        state = "running" if guest["running"] else "shut off"
        yield "Guest", f"{guest['name']} ({guest['id']}), {state}"
        if not is_remote:
            server, flavor = guest["serverName"] or _UNKNOWN, guest["flavor"] or _UNKNOWN
            project = " ".join(filter(None, (guest["project"], guest["projectId"]))) or _UNKNOWN
            yield "", f"server {server}, flavor {flavor}, project {project}"
    if not facts["guestsKnown"]:
        yield (
            "Guests",
            "as last seen, since libvirt is not being read" if facts["guests"] else _UNKNOWN,
        )
    elif not facts["guests"]:
        yield "Guests", "none"
    for each in facts["otherHolders"] or ():
        yield "Held by", each
