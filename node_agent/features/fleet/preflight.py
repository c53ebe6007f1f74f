"""Plans the drain of one host, or of several at once. It changes nothing."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.routes import Arguments, route
from node_agent.conf.settings import Settings
from node_agent.documents import Document, to_json
from node_agent.features.fleet import reader, solver
from node_agent.features.fleet.model import Drain, FleetHost, InstanceMove, Shortfall
from node_agent.features.fleet.policy import planner, report
from node_agent.features.fleet.policy.hypervisors import HostParser
from node_agent.features.fleet.policy.program import Solve
from node_agent.features.fleet.reader import Fleet
from node_agent.features.fleet.status import describe_mobility
from node_agent.model.errors import Refused
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.model.usage import Topic
from node_agent.model.virt import LibvirtStatus
from node_agent.objects.source import Objects
from node_agent.policy import describe

_planning = threading.Lock()
"""Held while planning, so that the service never has two fleets in memory."""
_HostName = Annotated[str, Meta(min_length=1, max_length=253, description="By default, this host.")]


class PreflightArguments(Arguments):
    """A request to plan a host's drain."""

    host: _HostName | None = None
    hosts: Annotated[
        tuple[_HostName, ...], Meta(max_length=200, description="More hosts, for one plan of all.")
    ] = ()


class DrainPlan(Document):
    """The plan for a drain, which says whether every guest of the host has a destination."""

    host: str
    """The first of `hosts`."""
    hosts: list[str]
    evictable: bool
    undecided: bool
    message: str
    instances: list[InstanceMove]
    shortfalls: list[Shortfall]
    hosts_left_out: dict[str, int]
    notes: list[str]


@route("POST", "/v1/preflight", slot_seconds=0)
def preflight(agent: Agent, arguments: PreflightArguments) -> DrainPlan:
    """Plan an eviction."""
    hosts = [*filter(None, [arguments.host]), *arguments.hosts]
    return document(plan_drain(agent.settings, lambda: agent.scanner.reread(holders=True), hosts))


def document(drain: Drain) -> DrainPlan:
    return DrainPlan(
        drain.hosts[0],
        list(drain.hosts),
        drain.evictable,
        drain.undecided,
        report.verdict(drain).message,
        list(drain.moves),
        list(drain.shortfalls),
        dict(drain.left_out),
        list(drain.notes),
    )


def plan_drain(
    settings: Settings,
    read: Callable[[], Snapshot],
    hosts: Sequence[str] = (),
    objects: Objects | None = None,
) -> Drain:
    """Plan one drain of `hosts`, or by default of this one, from the cluster or other `objects`.

    This host's guests come from `read`. Those of another, or of a host that is named together with
    saved objects, come from its Hypervisor object.
    """
    objects = objects or Objects(settings)
    names = list(dict.fromkeys(hosts or [settings.host]))
    local = None
    if not hosts or (names == [settings.host] and not objects.is_saved):
        snapshot = read()
        libvirt = snapshot.host.libvirt
        unknown = snapshot.usage.unknown.get(Topic.GUESTS)
        if unknown and not (objects.is_saved and libvirt.status is LibvirtStatus.OFF):
            raise unknown.obstacle.error()
        if libvirt.absent:
            return Drain((settings.host,))
        if not unknown:
            details = to_json(describe.details(snapshot))
            details["mobility"] = to_json(describe_mobility(settings, snapshot))
            own = {"metadata": {"name": settings.host}, "status": {"gpu": details}}
            local = HostParser().parse(own, with_guests=True)
    if local and not local.guests and not objects.is_saved:
        return Drain((settings.host,))
    with _planning:
        return plan(names, reader.read(objects, set(names).__contains__), local)


def plan(
    names: Sequence[str], fleet: Fleet, local: FleetHost | None = None, solve: Solve = solver.solve
) -> Drain:
    """Plan a drain of these hosts. `local` stands in for what the only one has published."""
    notes = list(fleet.notes)
    if local is None:
        sources = fleet.named(names)
    elif published := fleet.hosts.get(local.name):
        sources = [replace(local, zone=published.zone)]
    else:
        sources = [local]
        notes.append(
            f"There is no Hypervisor {local.name}, so this host counts as being in no zone."
        )
    if unknown := [each.name for each in sources if each.guests is None]:
        cause = f"The Hypervisor {listed(unknown)} does not say which guests it has"
        raise Refused("GuestsUnknown", cause, "Check that host's agent, its libvirt, and the CRD.")
    drain = planner.plan(sources, fleet.hosts.values(), solve)
    return replace(drain, notes=(*notes, *drain.notes))
