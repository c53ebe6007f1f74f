"""Reads the fleet, from the cluster or from a file: its hosts, their Evictions and Leases."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from node_agent.conf.settings import Settings
from node_agent.features.fleet import fleet_file
from node_agent.features.fleet.model import SILENT, FleetHost
from node_agent.features.fleet.policy.hypervisors import HostParser
from node_agent.model.errors import BadInput
from node_agent.model.hypervisor import no_such_host
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.policy import leases
from node_agent.policy.published import MALFORMED

if TYPE_CHECKING:
    from node_agent.clients.kubernetes import KubernetesApi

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


class Objects:
    """One reading of the fleet's objects. Evictions come first, if the source has an order."""

    def __init__(self, settings: Settings, path: str | None) -> None:
        self._settings = settings
        self._path = path
        self._namespace = settings.kubernetes.lease_namespace
        self.notes: list[str] = []
        self._now = time.time()
        """The time by which Leases are judged. For a file, it is when that was saved."""

    def __iter__(self) -> Iterator[Json]:
        if self._path:
            with contextlib.suppress(OSError):  # Reading it will name the cause.
                self._now = os.stat(self._path).st_mtime
            yield from fleet_file.read(self._path)
        elif self._settings.kubernetes.enabled:
            yield from self._from_cluster()
        else:
            cause = "The other hosts are unknown, since [kubernetes] enabled is false"
            raise BadInput("BadConfiguration", cause, "Enable it, or give --fleet FILE.")

    def is_silent(self, lease: Json) -> bool:
        # kube-node-lease has Leases of the same names.
        is_own = lease["metadata"].get("namespace", self._namespace) == self._namespace
        return is_own and leases.has_expired(lease, self._now)

    def _from_cluster(self) -> Iterator[Json]:
        from node_agent.clients.hypervisors import HypervisorClient
        from node_agent.clients.kubernetes import KubernetesApi

        options = self._settings.kubernetes
        with contextlib.closing(KubernetesApi(options)) as api:
            client = HypervisorClient(api, self._settings.host, options.api_group)
            group = client.served_group()
            yield from self._optional(api, f"/apis/{group}/v1/evictions", "Eviction")
            yield from self._optional(api, leases.path(self._namespace), "Lease")
            yield from client.all(group)

    def _optional(self, api: "KubernetesApi", path: str, kind: str) -> Iterator[Json]:
        if (listed := api.list_if_allowed(path)) is None:
            hosts = "silent hosts" if kind == "Lease" else "drains without maintenance"
            self.notes.append(f"{kind}s may not be listed, so {hosts} go unnoticed.")
        yield from (each | {"kind": kind} for each in listed or ())


def read(
    settings: Settings, path: str | None, guests_of: Guests | None = None, with_shapes: bool = False
) -> Fleet:
    objects = Objects(settings, path)
    if guests_of and path and not os.path.isfile(path):
        guests_of = everyone  # A pipe cannot be read again for an Eviction that comes late.
    fleet = parse(objects, guests_of, objects.is_silent, with_shapes)
    late = {
        h.name for h in fleet.hosts.values() if h.draining and h.guests_known and h.guests is None
    }
    if guests_of and late and path and os.path.isfile(path):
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
