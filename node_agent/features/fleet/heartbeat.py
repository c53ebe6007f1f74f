"""Renews this host's Lease, so that others can tell a quiet agent from a dead one."""

import contextlib
import math
import time
from datetime import UTC, datetime
from urllib.parse import quote

from node_agent.agent.agent import Agent
from node_agent.clients.hypervisors import FIELD_MANAGER, HypervisorClient
from node_agent.clients.kubernetes import APPLY, KubernetesApi
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import Hypervisor
from node_agent.model.outcome import Change, Verdict
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.policy import leases

_ALIVE = Verdict(True, Reason.SYNCED, "The heartbeat Lease is kept.")


class Heartbeat:
    """The Publisher of the Lease. The loop's resyncs drive it, so a stuck loop falls silent."""

    name = "lease"

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        collection = leases.path(agent.settings.kubernetes.lease_namespace)
        self._path = f"{collection}/{quote(agent.settings.host, safe='')}"
        self._due = 0.0
        self._duration = 0

    def refresh(self) -> None:
        """Read nothing. The next renewal repairs a Lease that someone has deleted."""

    def publish(self, snapshot: Snapshot) -> Verdict:
        """Renew the Lease if that is due. A command does not, since nothing would follow it up."""
        duration = leases.duration(self._agent.settings.discovery.interval)
        is_due = time.monotonic() >= self._due or duration != self._duration
        # A decommissioned host is about to be switched off, which is no cause for an alert.
        is_leaving = is_due and self._agent.store.read().lifecycle.decommission
        if is_due and self._agent.is_service and not (self._agent.dry_run or is_leaving):
            try:
                with self._connected() as api:
                    self._renew(api, duration)
            except AgentError as error:  # The next resync tries again. No other work depends on it.
                return Verdict(False, error.reason, f"The Lease cannot be renewed. {error}")
        return _ALIVE

    def withdraw(self) -> list[str]:
        self._due = 0.0
        with self._connected() as api:
            if api.request("GET", self._path, allow=(403, 404)).status == 200:
                if not self._agent.dry_run:
                    api.request("DELETE", self._path, allow=(404,))
                self._agent.changes.report(
                    Change(self.name, "delete the Lease", self._agent.settings.host)
                )
        return []

    def close(self) -> None:
        pass

    def _connected(self) -> contextlib.closing[KubernetesApi]:
        return contextlib.closing(KubernetesApi(self._agent.settings.kubernetes))

    def _renew(self, api: KubernetesApi, duration: int) -> None:
        age = self._age(api, duration)
        if not 0 <= age < leases.RENEW_SECONDS:  # A restart writes nothing.
            settings = self._agent.settings
            owner = HypervisorClient(api, settings.host, settings.kubernetes.api_group).get()
            query = f"?fieldManager={FIELD_MANAGER}&force=true"
            api.request("PATCH", self._path + query, _lease(owner, duration), APPLY)
            age = 0
        self._due, self._duration = time.monotonic() + leases.RENEW_SECONDS - age, duration

    def _age(self, api: KubernetesApi, duration: int) -> float:
        """Return the Lease's age, which is infinite if it is missing or has another duration.

        The answer is dropped here, so that it is not in memory together with the next one.
        """
        held = dict(api.request("GET", self._path, allow=(404,)).body)
        if (held.get("spec") or {}).get("leaseDurationSeconds") != duration:
            return math.inf
        return time.time() - (leases.renewed_at(held) or -math.inf)


def _lease(owner: Hypervisor, duration: int) -> Json:
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": owner.name, "ownerReferences": [leases.owned_by(owner)]},
        "spec": {
            "holderIdentity": owner.name,
            "leaseDurationSeconds": duration,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        },
    }
