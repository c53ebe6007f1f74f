"""The one way to the fleet's objects, whether they are in the cluster, a file or a folder."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote

from node_agent.conf.settings import Settings
from node_agent.model.errors import BadInput
from node_agent.model.hypervisor import no_such_host
from node_agent.model.plain_json import Json
from node_agent.objects import saved
from node_agent.policy import leases, published
from node_agent.policy.published import Age

if TYPE_CHECKING:
    from node_agent.clients.hypervisors import HypervisorClient
    from node_agent.clients.kubernetes import KubernetesApi

MAX_AGE = 3600.0


@dataclass(frozen=True, slots=True)
class Saved:
    """A file or a folder that stands in for the cluster."""

    path: str
    max_age: float = MAX_AGE
    """The age in seconds from which the output of `status` counts as a silent host's."""


class Objects:
    """The fleet's Hypervisors, Evictions and Leases. Each iteration reads them anew."""

    def __init__(self, settings: Settings, stand_in: Saved | None = None) -> None:
        self._settings = settings
        self._saved = stand_in
        self._namespace = settings.kubernetes.lease_namespace
        self.notes: list[str] = []
        self._now = time.time()
        """The time by which Leases are judged. For a file, it is when that was saved."""

    @property
    def is_saved(self) -> bool:
        return self._saved is not None

    @property
    def is_pipe(self) -> bool:
        """Whether they can be read only once."""
        path = self._saved.path if self._saved else None
        return bool(path and not (os.path.isfile(path) or os.path.isdir(path)))

    def __iter__(self) -> Iterator[Json]:
        """Yield the objects. Evictions and Leases come first, if the source has an order."""
        self.notes = []
        if self._saved is None:
            yield from self._from_cluster()
        elif os.path.isdir(self._saved.path):
            yield from saved.of_folder(self._saved.path, self._saved.max_age, self.notes.append)
        else:
            with contextlib.suppress(OSError):  # Reading it will name the cause.
                self._now = os.stat(self._saved.path).st_mtime
            yield from saved.of_file(self._saved.path, self._saved.max_age)

    def hypervisors(self, heartbeats: dict[str, Json]) -> Iterator[Json]:
        """Yield the Hypervisors. At the end, `heartbeats` has each host's Lease by its name."""
        for document in self:
            kind = document.get("kind")
            if kind == "Lease" and self._is_own(document):
                heartbeats[document["metadata"]["name"]] = {"spec": document.get("spec")}
            elif kind not in ("Lease", "Eviction"):
                yield document

    def one(self, name: str) -> tuple[Json, Age]:
        """Return one host's Hypervisor, and how old it is."""
        if self._saved is None:
            with self._connected(name) as (api, client):
                if (document := client.document()) is None:
                    raise no_such_host(name, client.names())
                path = f"{leases.path(self._namespace)}/{quote(name, safe='')}"
                lease = dict(api.request("GET", path, allow=(403, 404)).body)
            return document, self.age(document, lease)
        heartbeats: dict[str, Json] = {}
        names, found = [], None
        for document in self.hypervisors(heartbeats):
            names.append(document["metadata"]["name"])
            found = document if names[-1] == name else found
        if found is None:
            raise no_such_host(name, names)
        return found, self.age(found, heartbeats.get(name))

    def age(self, hypervisor: Json, lease: Json | None) -> Age:
        is_silent = bool(lease and leases.has_expired(lease, self._now))
        return published.age(hypervisor, lease, time.time(), is_silent)

    def is_silent(self, lease: Json) -> bool:
        return self._is_own(lease) and leases.has_expired(lease, self._now)

    def _is_own(self, lease: Json) -> bool:
        """kube-node-lease has Leases of the same names."""
        return bool(lease["metadata"].get("namespace", self._namespace) == self._namespace)

    @contextlib.contextmanager
    def _connected(self, name: str) -> Iterator[tuple["KubernetesApi", "HypervisorClient"]]:
        options = self._settings.kubernetes
        if not options.enabled:
            cause = "The other hosts are unknown, since [kubernetes] enabled is false"
            remedy = "Give --fleet a folder with each host's `node-agent status`, or enable it."
            raise BadInput("BadConfiguration", cause, remedy)
        from node_agent.clients.hypervisors import HypervisorClient
        from node_agent.clients.kubernetes import KubernetesApi

        with contextlib.closing(KubernetesApi(options)) as api:
            yield api, HypervisorClient(api, name, options.api_group)

    def _from_cluster(self) -> Iterator[Json]:
        with self._connected(self._settings.host) as (api, client):
            group = client.served_group()
            yield from self._optional(api, f"/apis/{group}/v1/evictions", "Eviction")
            yield from self._optional(api, leases.path(self._namespace), "Lease")
            yield from client.all(group)

    def _optional(self, api: "KubernetesApi", path: str, kind: str) -> Iterator[Json]:
        if (listed := api.list_if_allowed(path)) is None:
            hosts = "silent hosts" if kind == "Lease" else "drains without maintenance"
            self.notes.append(f"{kind}s may not be listed, so {hosts} go unnoticed.")
        yield from (each | {"kind": kind} for each in listed or ())
