"""Plans a host's drain, and counts the fleet's GPUs. Neither changes anything."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.routes import Arguments, route
from node_agent.conf.settings import Settings
from node_agent.documents import Document
from node_agent.features.fleet import fleet_file
from node_agent.features.fleet.model import Drain, FleetHost, InstanceMove, Shortfall
from node_agent.features.fleet.policy import counts, hypervisors, planner, report
from node_agent.features.fleet.status import describe_mobility
from node_agent.model.errors import BadInput, Refused
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.usage import Topic
from node_agent.model.virt import LibvirtStatus
from node_agent.policy import describe

_planning = threading.Lock()
"""Held while planning, so that the service never has two fleets in memory."""
_HostName = Annotated[str, Meta(min_length=1, max_length=253, description="By default, this host.")]


class PreflightArguments(Arguments):
    """A request to plan a host's drain."""

    host: _HostName | None = None


class DrainPlan(Document):
    """The plan for a drain, which says whether every guest of the host has a destination."""

    host: str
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
    drain = plan_drain(agent.settings, lambda: agent.reread(holders=True), arguments.host)
    return document(drain)


def document(drain: Drain) -> DrainPlan:
    return DrainPlan(
        drain.host,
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
    host: str | None = None,
    path: str | None = None,
) -> Drain:
    """Plan a drain of `host`, or by default of this one, from the cluster or the file `path`.

    This host's guests come from `read`. Those of another, or of a host that is named together with
    a file, come from its Hypervisor object.
    """
    name, local = host or settings.host, None
    if host is None or (host == settings.host and path is None):
        snapshot = read()
        libvirt, unknown = snapshot.host.libvirt, snapshot.usage.unknown.get(Topic.GUESTS)
        if unknown and not (path and libvirt.status is LibvirtStatus.OFF):
            raise unknown.obstacle.error()
        if libvirt.absent:
            return Drain(name)
        if not unknown:
            local = describe.details(snapshot) | {"mobility": describe_mobility(settings, snapshot)}
    if local and not local["mobility"]["guests"] and path is None:
        return Drain(name)
    with _planning:
        return plan(name, _documents(settings, path), local)


def plan(name: str, documents: Iterable[Json], local: Json | None = None) -> Drain:
    """Plan a drain of the Hypervisor `name`. `local` replaces its published `status.gpu`."""
    parser, own, fleet = hypervisors.HostParser(), None, dict[str, FleetHost]()
    for document in documents:
        if document["metadata"]["name"] == name:
            own = document
        else:
            fleet[document["metadata"]["name"]] = parser.parse(document)
    notes: tuple[str, ...] = ()
    if own is None and local is None:
        cause = f"There is no Hypervisor {one_line(name)}"
        raise BadInput("NoSuchHost", cause, "See the names in `node-agent fleet`.")
    if own is None:
        own = {"metadata": {"name": name}}
        notes = (f"There is no Hypervisor {name}, so this host counts as being in no zone.",)
    if local:
        own = {"metadata": own["metadata"], "status": {"gpu": local}}
    guests = hypervisors.instances(own)
    if guests is None:
        cause = f"The Hypervisor {one_line(name)} does not say which guests it has"
        raise Refused("GuestsUnknown", cause, "Check that host's agent, its libvirt, and the CRD.")
    drain = planner.plan(parser.parse(own), guests, fleet.values())
    return replace(drain, notes=(*notes, *drain.notes))


def fleet(settings: Settings, path: str | None) -> Json:
    found = map(hypervisors.HostParser().parse, _documents(settings, path))
    return counts.count({host.name: host for host in found}.values())


def _documents(settings: Settings, path: str | None) -> Iterator[Json]:
    if path:
        yield from fleet_file.read(path)
    elif settings.kubernetes.enabled:
        from node_agent.clients.hypervisors import connected

        with connected(settings) as client:
            yield from client.all()
    else:
        cause = "The other hosts are unknown, since [kubernetes] enabled is false"
        raise BadInput("BadConfiguration", cause, "Enable it, or give --fleet FILE.")
