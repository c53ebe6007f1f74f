"""The cluster's few places for a restart of nova-compute. Each is a Lease that does not expire."""

import contextlib
from datetime import UTC, datetime
from urllib.parse import quote

from node_agent.clients.hypervisors import HypervisorClient
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.conf.settings import Settings
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line
from node_agent.policy import leases

_PREFIX = "node-agent.nova-restart."
"""deploy/base/admission.yaml knows these Leases by it."""
LABEL = "node-agent.c5c3.io/nova-restart"


def take(settings: Settings) -> list[str]:
    """Take a place, or keep the one that the host has. Else return the hosts that have them."""
    if not settings.kubernetes.enabled:
        return []
    with contextlib.closing(KubernetesApi(settings.kubernetes)) as api:
        while True:
            holders = _holders(api, settings)
            if settings.host in holders.values():
                return []
            if len(holders) >= settings.nova.max_restarts:
                return sorted(one_line(holder, 253) for holder in holders.values())
            names = (f"{_PREFIX}{number}" for number in range(settings.nova.max_restarts))
            lease = _lease(api, settings, next(name for name in names if name not in holders))
            if api.request("POST", _path(settings), lease, allow=(409,)).status != 409:
                return []
            if _holders(api, settings) == holders:
                return [f"a Lease {lease['metadata']['name']} without the label {LABEL}"]


def give_up(settings: Settings) -> None:
    if not settings.kubernetes.enabled:
        return
    with contextlib.closing(KubernetesApi(settings.kubernetes)) as api:
        for lease in _listed(api, settings):
            if _holder(lease) == settings.host:
                path = f"{_path(settings)}/{quote(lease['metadata']['name'], safe='')}"
                only_this = {"preconditions": {"uid": lease["metadata"]["uid"]}}
                api.request("DELETE", path, only_this, allow=(404, 409))


def _path(settings: Settings) -> str:
    return leases.path(settings.kubernetes.lease_namespace)


def _listed(api: KubernetesApi, settings: Settings) -> list[Json]:
    reply = api.request("GET", f"{_path(settings)}?labelSelector={quote(LABEL, safe='')}")
    return list(reply.body["items"])


def _holder(lease: Json) -> str:
    return str((lease.get("spec") or {}).get("holderIdentity", ""))


def _holders(api: KubernetesApi, settings: Settings) -> dict[str, str]:
    return {lease["metadata"]["name"]: _holder(lease) for lease in _listed(api, settings)}


def _lease(api: KubernetesApi, settings: Settings, name: str) -> Json:
    """Return a Lease that is deleted together with its host's Hypervisor."""
    owner = HypervisorClient(api, settings.host, settings.kubernetes.api_group).get()
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": name,
            "labels": {LABEL: "true"},
            "ownerReferences": [leases.owned_by(owner)],
        },
        "spec": {
            "holderIdentity": settings.host,
            "acquireTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        },
    }
