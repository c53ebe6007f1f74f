"""Writes a plan of `reslice` into the Hypervisors' annotations, one run at a time."""

import contextlib
import getpass
import socket
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from node_agent.clients.failures import retry_when_stale
from node_agent.clients.hypervisors import HypervisorClient
from node_agent.clients.kubernetes import JSON, KubernetesApi
from node_agent.conf.settings import Settings
from node_agent.features.fleet.model import Shapes
from node_agent.model.errors import AgentError, Refused
from node_agent.model.hypervisor import SHAPES_ANNOTATION
from node_agent.model.text import one_line
from node_agent.policy import leases, orders
from node_agent.status import CardChange

LEASE = "node-agent.reslice"
"""The chart's rights know it by this name."""

_LEASE_SECONDS = 600


class OrderBook:
    """Writes under a Lease, since two runs side by side could take one surplus twice."""

    def __init__(self, api: KubernetesApi, settings: Settings) -> None:
        self._api = api
        self._group = HypervisorClient(
            api, settings.host, settings.kubernetes.api_group
        ).served_group()
        self._leases = leases.path(settings.kubernetes.lease_namespace)
        self._who = self._ask_who()
        self._ends_at = 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Hold the Lease. That of a run that was killed is taken over when it has expired."""
        present = self._api.request("GET", f"{self._leases}/{LEASE}", allow=(404,))
        if present.status == 200 and leases.has_expired(present.body, time.time()):
            self._delete(present.body["metadata"]["uid"])
        spec = {
            "holderIdentity": self._who,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        lease = {"metadata": {"name": LEASE}, "spec": spec}
        made = self._api.request("POST", self._leases, lease, JSON, allow=(409,))
        if made.status == 409:
            remedy = (
                f"Run it again later. The Lease {LEASE} of a killed run ends after ten minutes."
            )
            raise Refused("ResliceRunning", "Another `reslice` is writing its orders", remedy)
        self._ends_at = time.monotonic() + 0.9 * _LEASE_SECONDS
        try:
            yield
        finally:
            with contextlib.suppress(AgentError):  # It then expires.
                self._delete(made.body["metadata"]["uid"])

    def write(self, host: str, planned_on: Shapes, changes: Sequence[CardChange]) -> None:
        """Record one host's changes, unless its orders are no longer those that the plan saw."""
        if time.monotonic() > self._ends_at:
            raise Refused("ResliceTooSlow", f"The time is up before {host}", "Run it again.")
        present = {card.tag for card in planned_on.cards}
        wanted = orders.changed(planned_on.orders or (), changes, present, self._who, time.time())
        client = HypervisorClient(self._api, host, self._group)

        def attempt() -> None:
            current = client.get()
            if current.shapes_annotation != planned_on.annotation:
                cause = f"Someone has changed the orders of {host} meanwhile"
                raise Refused("OrdersChanged", cause, "Run it again.")
            client.annotate(current, SHAPES_ANNOTATION, orders.write(wanted))

        retry_when_stale(attempt, lambda: None)

    def _delete(self, uid: str) -> None:
        only_this = {"preconditions": {"uid": uid}}
        self._api.request("DELETE", f"{self._leases}/{LEASE}", only_this, JSON, allow=(404, 409))

    def _ask_who(self) -> str:
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        reply = self._api.request("POST", path, {}, JSON, allow=(403, 404))
        if reply.status < 300:
            return one_line(reply.body["status"]["userInfo"]["username"], 200)
        return one_line(f"{getpass.getuser()}@{socket.gethostname()}", 200)
