"""Turns the fleet's objects into the planners' hosts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from node_agent.features.fleet.model import SILENT, FleetHost
from node_agent.features.fleet.policy.hypervisors import HostParser
from node_agent.model.hypervisor import no_such_host
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.objects.source import Objects
from node_agent.policy.published import MALFORMED

Guests = Callable[[str], bool]
"""Says by its name whether a host's guests are needed."""


@dataclass(slots=True)
class Fleet:
    """The hosts by name, and notes on what could not be read of them."""

    hosts: dict[str, FleetHost] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def named(self, names: Iterable[str]) -> list[FleetHost]:
        try:
            return [self.hosts[name] for name in dict.fromkeys(names)]
        except KeyError as error:
            raise no_such_host(error.args[0], self.hosts) from None


def read(objects: Objects, guests_of: Guests | None = None, with_shapes: bool = False) -> Fleet:
    if guests_of and objects.is_pipe:
        guests_of = everyone  # A pipe cannot be read again for an Eviction that comes late.
    fleet = parse(objects, guests_of, objects.is_silent, with_shapes)
    late = {
        h.name for h in fleet.hosts.values() if h.draining and h.guests_known and h.guests is None
    }
    if guests_of and late and objects.is_saved and not objects.is_pipe:
        fleet = parse(
            objects, lambda name: name in late or guests_of(name), objects.is_silent, with_shapes
        )
    fleet.notes += objects.notes
    return fleet


def parse(
    documents: Iterable[Json],
    guests_of: Guests | None = None,
    is_silent: Callable[[Json], bool] = lambda lease: False,
    with_shapes: bool = False,
) -> Fleet:
    """Parse the objects. With `guests_of`, keep the guests of those hosts and of all that drain."""
    parser, fleet, evicted, silent = HostParser(with_shapes), Fleet(), set[str](), set[str]()
    for document in documents:
        kind, name = document.get("kind"), document["metadata"]["name"]
        if kind == "Lease":
            silent.update([name] if is_silent(document) else ())
        elif kind == "Eviction":
            evicted.update(_evicted_by(document))
        else:
            wanted = bool(
                guests_of and (guests_of(name) or name in evicted or _in_maintenance(document))
            )
            host = parser.parse(document, wanted)
            fleet.hosts[host.name] = host
    for name in evicted & fleet.hosts.keys():
        unavailable = fleet.hosts[name].unavailable or "being drained"
        fleet.hosts[name] = replace(fleet.hosts[name], draining=True, unavailable=unavailable)
    for name in silent & fleet.hosts.keys():
        fleet.hosts[name] = replace(fleet.hosts[name], unavailable=SILENT)
    return fleet


def everyone(_: str) -> bool:
    return True


def _evicted_by(eviction: Json) -> list[str]:
    """Return the host of an Eviction that is running. A malformed one names none."""
    try:
        conditions = (eviction.get("status") or {}).get("conditions") or ()
        ended = any((each["type"], each["status"]) == ("Evicting", "False") for each in conditions)
        return [] if ended else [one_line(eviction["spec"]["hypervisor"], 253)]
    except MALFORMED:
        return []


def _in_maintenance(hypervisor: Json) -> bool:
    return isinstance(spec := hypervisor.get("spec"), dict) and bool(spec.get("maintenance"))
