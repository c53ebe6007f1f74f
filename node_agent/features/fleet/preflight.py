"""Can this host be drained? And what has the fleet free? Neither changes anything."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from oslo_config import cfg

from node_agent.agent import cloud, survey
from node_agent.features.fleet import fleet_file
from node_agent.features.fleet.model import Drain, Member
from node_agent.features.fleet.policy import census, members, planner
from node_agent.features.lifecycle.policy import access
from node_agent.model.errors import BadInput, Refused
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.virt import LibvirtStatus
from node_agent.policy import describe

Document = dict[str, Any]


def preflight(
    conf: cfg.ConfigOpts,
    host: str | None = None,
    path: str | None = None,
    snapshot: Snapshot | None = None,
) -> Drain:
    """This host is read afresh. Another, or one that is named in a file, is taken at its word."""
    name, local = host or conf.host, None
    if host is None or (host == conf.host and path is None):
        snapshot = snapshot or survey.look_only(conf)[0]
        unknown = access.unknown_guests(snapshot.host.libvirt)
        if unknown and not (path and snapshot.host.libvirt.status is LibvirtStatus.OFF):
            raise unknown
        if snapshot.host.libvirt.absent:
            return Drain(name)
        if not unknown:
            local = describe.details(snapshot.host) | {"mobility": snapshot.mobility}
    if local and not local["mobility"]["guests"] and path is None:
        return Drain(name)
    return plan(name, _documents(conf, path), local)


def plan(name: str, documents: Iterable[Document], local: Document | None = None) -> Drain:
    """`local` stands in for the host's own `status.gpu`."""
    reducer, own, fleet = members.Reducer(), None, dict[str, Member]()
    for document in documents:
        if document["metadata"]["name"] == name:
            own = document
        else:
            fleet[document["metadata"]["name"]] = reducer.member(document)
    notes: tuple[str, ...] = ()
    if own is None and local is None:
        cause = f"There is no Hypervisor {one_line(name)}"
        raise BadInput("NoSuchHost", cause, "See the names in `node-agent fleet`.")
    if own is None:
        own = {"metadata": {"name": name}}
        notes = (f"There is no Hypervisor {name}, so this host counts as being in no zone.",)
    if local:
        own = {"metadata": own["metadata"], "status": {"gpu": local}}
    guests = members.tenants(own)
    if guests is None:
        cause = f"The Hypervisor {one_line(name)} does not say which guests it has"
        raise Refused("GuestsUnknown", cause, "Check that host's agent, its libvirt, and the CRD.")
    drain = planner.plan(reducer.member(own), guests, fleet.values())
    return replace(drain, notes=(*notes, *drain.notes))


def fleet(conf: cfg.ConfigOpts, path: str | None) -> Document:
    found = map(members.Reducer().member, _documents(conf, path))
    return census.count({member.name: member for member in found}.values())


def _documents(conf: cfg.ConfigOpts, path: str | None) -> Iterator[Document]:
    if path:
        yield from fleet_file.read(path)
    elif conf.kubernetes.enabled:
        with cloud.hypervisors(conf) as client:
            yield from client.all()
    else:
        cause = "The other hosts are unknown, since [kubernetes] enabled is false"
        raise BadInput("BadConfiguration", cause, "Enable it, or give --fleet FILE.")
