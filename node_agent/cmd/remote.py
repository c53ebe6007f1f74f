"""Reaches other hosts through their Hypervisor objects, with nothing but a kubeconfig."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote

from node_agent.clients.hypervisors import HypervisorClient
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.conf.settings import Settings
from node_agent.documents import Document, parse
from node_agent.model.errors import BadInput, Refused
from node_agent.model.hypervisor import no_such_host
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.policy import leases, published
from node_agent.policy.published import Age, FindingGroup
from node_agent.status import HostStatus, PublishedFinding


@dataclass(frozen=True, slots=True)
class RemoteHost:
    """What another host has published, and how old that is."""

    name: str
    status: HostStatus
    raw_status: Json
    """It also has the fields that only a newer agent knows."""
    age: Age
    client: HypervisorClient

    def fields(self) -> Json:
        return {"host": self.name, **self.age.fields()}


@contextlib.contextmanager
def connect(settings: Settings, name: str) -> Iterator[RemoteHost]:
    """Yield the host. A status that cannot be made sense of in the block is refused."""
    with connected(settings) as api:
        client = HypervisorClient(api, name, settings.kubernetes.api_group)
        if (document := client.document()) is None:
            raise no_such_host(name, client.names())
        path = f"{leases.path(settings.kubernetes.lease_namespace)}/{quote(name, safe='')}"
        reply = api.request("GET", path, allow=(403, 404))
        try:
            age = published.age(document, dict(reply.body), time.time())
            status = published.status_of(document)
            yield RemoteHost(name, parse(status, HostStatus), status, age, client)
        except published.MALFORMED:
            cause = f"The status of the Hypervisor {one_line(name)} is malformed"
            raise Refused("StatusMalformed", cause, "Run `node-agent sync` on that host.") from None


class FleetFindings(Document):
    """The fleet's findings by code, and the hosts whose findings are old or unknown."""

    findings: list[FindingGroup]
    hosts: int
    unknown_hosts: list[str]
    silent_hosts: list[str]
    age_seconds: int
    """The age of the oldest answer from an agent that is not silent."""


def all_findings(settings: Settings) -> FleetFindings:
    result = FleetFindings([], 0, [], [], 0)
    now = time.time()

    def by_host() -> Iterator[tuple[str, list[PublishedFinding]]]:
        for document in client.all(client.served_group()):
            name = one_line(document["metadata"]["name"], 253)
            try:
                findings = parse(document["status"]["gpu"]["findings"], list[PublishedFinding])
            except published.MALFORMED:
                result.unknown_hosts.append(name)
                continue
            result.hosts += 1
            age = published.age(document, heartbeats.get(name), now)
            if age.is_silent:
                result.silent_hosts.append(name)
            else:
                result.age_seconds = max(result.age_seconds, age.seconds or 0)
            yield name, findings

    with connected(settings) as api:
        client = HypervisorClient(api, settings.host, settings.kubernetes.api_group)
        listed = api.list_if_allowed(leases.path(settings.kubernetes.lease_namespace)) or ()
        heartbeats = {lease["metadata"]["name"]: {"spec": lease.get("spec")} for lease in listed}
        result.findings = published.group_findings(by_host())
    return result


def connected(settings: Settings) -> contextlib.closing[KubernetesApi]:
    if not settings.kubernetes.enabled:
        cause = "Other hosts cannot be asked, since [kubernetes] enabled is false"
        raise BadInput("BadConfiguration", cause, "Enable it, or run the command on that host.")
    return contextlib.closing(KubernetesApi(settings.kubernetes))
