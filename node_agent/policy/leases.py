"""The heartbeat Leases: how long one lasts, and when one has expired."""

import math
from datetime import datetime

from node_agent.model.hypervisor import Hypervisor
from node_agent.model.plain_json import Json

RENEW_SECONDS = 200


def path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


def owned_by(owner: Hypervisor) -> Json:
    """Return the reference with which a Lease is deleted together with its Hypervisor."""
    kind = {"apiVersion": f"{owner.group}/v1", "kind": "Hypervisor"}
    return kind | {"name": owner.name, "uid": owner.uid}


def duration(resync_interval: float) -> int:
    """Return a duration that outlasts one missed renewal. Each waits for a resync."""
    return 3 * math.ceil(max(RENEW_SECONDS, resync_interval))


def renewed_at(lease: Json) -> float | None:
    try:
        return datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp()
    except (LookupError, TypeError, ValueError):
        return None


def has_expired(lease: Json, now: float) -> bool:
    renewed = renewed_at(lease)
    seconds = lease["spec"].get("leaseDurationSeconds") if renewed else None
    return isinstance(seconds, int) and renewed is not None and renewed + seconds < now
