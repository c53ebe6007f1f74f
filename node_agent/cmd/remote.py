"""Reads what other hosts have published, for the commands that also work from a desk."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from node_agent.conf.settings import Settings
from node_agent.documents import Document, parse
from node_agent.model.errors import BadInput, Refused
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.objects.source import Objects
from node_agent.policy import published
from node_agent.policy.published import Age, FindingGroup
from node_agent.status import HostStatus, PublishedFinding

if TYPE_CHECKING:
    from node_agent.clients.kubernetes import KubernetesApi


@dataclass(frozen=True, slots=True)
class RemoteHost:
    """What another host has published, and how old that is."""

    name: str
    status: HostStatus
    raw_status: Json
    """It also has the fields that only a newer agent knows."""
    age: Age

    def fields(self) -> Json:
        return {"host": self.name, **self.age.fields()}


def host_named(objects: Objects, name: str) -> contextlib.AbstractContextManager[RemoteHost]:
    return reading(*objects.one(name))


@contextlib.contextmanager
def reading(document: Json, age: Age) -> Iterator[RemoteHost]:
    """Yield the host. A status that cannot be made sense of in the block is refused."""
    name = one_line(document["metadata"]["name"], 253)
    try:
        status = published.status_of(document)
        yield RemoteHost(name, parse(status, HostStatus), status, age)
    except published.MALFORMED:
        cause = f"The status of the Hypervisor {name} is malformed"
        raise Refused("StatusMalformed", cause, "Run `node-agent sync` on that host.") from None


class FleetFindings(Document):
    """The fleet's findings by code, and the hosts whose findings are old or unknown."""

    findings: list[FindingGroup]
    hosts: int
    unknown_hosts: list[str]
    silent_hosts: list[str]
    age_seconds: int
    """The age of the oldest answer from an agent that is not silent."""


def all_findings(objects: Objects) -> FleetFindings:
    result = FleetFindings([], 0, [], [], 0)
    heartbeats: dict[str, Json] = {}
    writes: dict[str, Json] = {}

    def by_host() -> Iterator[tuple[str, list[PublishedFinding]]]:
        for document in objects.hypervisors(heartbeats):
            name = one_line(document["metadata"]["name"], 253)
            try:
                findings = parse(document["status"]["gpu"]["findings"], list[PublishedFinding])
                writes[name] = published.only_times(document)
            except published.MALFORMED:
                result.unknown_hosts.append(name)
            else:
                yield name, findings

    result.findings = published.group_findings(by_host())
    result.hosts = len(writes)
    for name, document in writes.items():
        age = objects.age(document, heartbeats.get(name))
        if age.is_silent:
            result.silent_hosts.append(name)
        else:
            result.age_seconds = max(result.age_seconds, age.seconds or 0)
    return result


def connected(settings: Settings) -> "contextlib.closing[KubernetesApi]":
    """Connect to the cluster, for a command that writes to it."""
    from node_agent.clients.kubernetes import KubernetesApi

    if not settings.kubernetes.enabled:
        cause = "Other hosts cannot be asked, since [kubernetes] enabled is false"
        raise BadInput("BadConfiguration", cause, "Enable it, or run the command on that host.")
    return contextlib.closing(KubernetesApi(settings.kubernetes))
