"""Reaches other hosts through their Hypervisor objects, with nothing but a kubeconfig."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote

from node_agent.clients.hypervisors import HypervisorClient
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.conf.settings import Settings
from node_agent.model.errors import BadInput, Refused
from node_agent.model.hypervisor import no_such_host
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.policy import leases, published
from node_agent.policy.published import Age


@dataclass(frozen=True, slots=True)
class RemoteHost:
    """What another host has published, and how old that is."""

    name: str
    status: Json
    age: Age
    client: HypervisorClient

    def fields(self) -> Json:
        return {"host": self.name, **self.age.fields()}


@contextlib.contextmanager
def visiting(settings: Settings, name: str) -> Iterator[RemoteHost]:
    """Yield the host. A status that cannot be made sense of in the block is refused."""
    with _connected(settings) as api:
        client = HypervisorClient(api, name, settings.kubernetes.api_group)
        if (document := client.document()) is None:
            raise no_such_host(name, client.names())
        path = f"{leases.path(settings.kubernetes.lease_namespace)}/{quote(name, safe='')}"
        reply = api.request("GET", path, allow=(403, 404))
        try:
            age = published.age(document, dict(reply.body), time.time())
            yield RemoteHost(name, published.status_of(document), age, client)
        except published.MALFORMED:
            cause = f"The status of the Hypervisor {one_line(name)} is malformed"
            raise Refused("StatusMalformed", cause, "Run `node-agent sync` on that host.") from None


def all_findings(settings: Settings) -> Json:
    """Return the fleet's findings by code, and the hosts whose findings are old or unknown."""
    unknown, silent, ages, now = list[str](), list[str](), list[Age](), time.time()

    def by_host() -> Iterator[tuple[str, list[Json]]]:
        for document in client.all(client.served_group()):
            name = one_line(document["metadata"]["name"], 253)
            try:
                findings = document["status"]["gpu"]["findings"]
                published.group_findings([(name, findings)])
            except published.MALFORMED:
                unknown.append(name)
                continue
            ages.append(published.age(document, held.get(name), now))
            silent.extend([name] if ages[-1].is_silent else ())
            yield name, findings

    with _connected(settings) as api:
        client = HypervisorClient(api, settings.host, settings.kubernetes.api_group)
        listed = api.list_if_allowed(leases.path(settings.kubernetes.lease_namespace))
        held = {each["metadata"]["name"]: {"spec": each.get("spec")} for each in listed or ()}
        findings = published.group_findings(by_host())
    oldest = max((each.seconds or 0 for each in ages if not each.is_silent), default=0)
    hosts = {"hosts": len(ages), "unknownHosts": unknown, "silentHosts": silent}
    return {"findings": findings, **hosts, "ageSeconds": oldest}


def _connected(settings: Settings) -> contextlib.closing[KubernetesApi]:
    if not settings.kubernetes.enabled:
        cause = "Other hosts cannot be asked, since [kubernetes] enabled is false"
        raise BadInput("BadConfiguration", cause, "Enable it, or run the command on that host.")
    return contextlib.closing(KubernetesApi(settings.kubernetes))
