"""Keeps this node's Koordinator Device object in sync, unless someone else writes it."""

import time
from collections.abc import Sequence
from urllib.parse import quote

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.clients.failures import retry_when_stale
from node_agent.clients.hypervisors import FIELD_MANAGER, HypervisorClient
from node_agent.clients.kubernetes import APPLY, JSON, KubernetesApi
from node_agent.features.koordinator import policy
from node_agent.host import nvidia
from node_agent.model.errors import AgentError, Refused
from node_agent.model.hypervisor import StatusPart
from node_agent.model.outcome import Change, Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed, timestamp
from node_agent.publish.publisher import DECOMMISSIONED, Publisher
from node_agent.threads import Latest

_VERSION = "scheduling.koordinator.sh/v1alpha1"
_NVIDIA = "nvidia"


class KoordinatorReconciler(Reconciler):
    """Gives the agent the publisher, and shows its last outcome in a condition."""

    def __init__(self, agent: Agent, condition: str) -> None:
        self._agent = agent
        self._condition = condition
        self._verdict: Latest[Verdict] = Latest()
        self._verdict.subscribe(lambda: agent.publishing.status_has_changed())

    def publishers(self) -> Sequence[Publisher]:
        return [KoordinatorPublisher(self._agent, self._verdict)]

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        return StatusPart(conditions={self._condition: self._verdict.value})


class KoordinatorPublisher:
    """Writes the Device object by server-side apply."""

    name = "koordinator"

    def __init__(self, agent: Agent, verdict: Latest[Verdict]) -> None:
        self._host = agent.settings.host
        self._api = KubernetesApi(agent.settings.kubernetes)
        self._nodes = HypervisorClient(self._api, self._host, None)
        self._path = f"/apis/{_VERSION}/devices/{quote(self._host, safe='')}"
        self._verdict = verdict
        self._report = agent.changes.report
        self._dry_run = agent.dry_run
        self._root = agent.sources.root
        self._minors: dict[PciAddress, int] = {}
        self._known: Json | None = None
        """The object as last seen. It is empty if there is none, and None until it is read."""

    def refresh(self) -> None:
        self._known = None

    def publish(self, snapshot: Snapshot) -> Verdict:
        try:
            verdict = retry_when_stale(lambda: self._publish(snapshot), self.refresh)
        except AgentError as error:
            self.refresh()
            self._verdict.set(Verdict.from_error(error))
            raise
        self._verdict.set(verdict)
        return verdict

    def withdraw(self) -> list[str]:
        def delete() -> None:
            current = self._read(crd_needed=False)
            if current and _writers(current) == {FIELD_MANAGER}:
                lock = {"resourceVersion": current["metadata"]["resourceVersion"]}
                if not self._dry_run:
                    self._api.request("DELETE", self._path, {"preconditions": lock}, JSON, (404,))
                self._report(Change(self.name, "delete Device", self._host))

        retry_when_stale(delete, self.refresh)
        self._known = None
        return []

    def close(self) -> None:
        self._api.close()

    def _publish(self, snapshot: Snapshot) -> Verdict:
        if snapshot.lifecycle.decommission:
            self.withdraw()
            return DECOMMISSIONED
        current = self._read() if self._known is None else self._known
        if others := _writers(current) - {FIELD_MANAGER}:
            return Verdict(
                False,
                "DeviceHasAnotherWriter",
                f"{listed(sorted(others))} writes the Device {self._host}, so the agent leaves it "
                "alone. Stop that writer and delete the object, or switch [koordinator] off.",
            )
        earlier = (current.get("spec") or {}).get("devices") or []
        # Removing a field leaves no manager behind, not even the one who removed it.
        if current and not earlier and not _writers(current):
            return Verdict(
                False,
                "DeviceEmptied",
                f"Someone else keeps the Device {self._host} empty, as koordlet does when its gate "
                "Accelerators is on and it finds no device. The agent leaves it alone, so no GPU "
                "is scheduled. Switch that gate off and delete the object.",
            )
        self._read_minors(snapshot)
        wanted = policy.wanted(snapshot, earlier, timestamp(time.time()), self._minors)
        if not current or earlier != wanted.devices or _metadata_differs(current, wanted):
            self._apply(current, wanted)
        if wanted.oversized_files:
            cause = (
                f"The Device {self._host} has room for {policy.DEVICES_BYTES >> 10} KiB of devices "
                f"and {policy.PARTITIONS_BYTES >> 10} KiB of partitions, so it lacks those of "
                f"{listed(wanted.oversized_files)}. The rest is in sync"
            )
            remedy = "Describe fewer devices or links in [vendor_files] directory."
            raise Refused("DeviceTooLarge", cause, remedy)
        message = " ".join(("The Device object is in sync.", *wanted.notes))
        return Verdict(True, "SyncedWithNotes" if wanted.notes else Reason.SYNCED, message)

    def _read_minors(self, snapshot: Snapshot) -> None:
        """Ask the driver. A GPU that is gone or silent keeps its minor, until another has it."""
        drivers = {gpu.address: gpu.driver for gpu in snapshot.host.gpus}
        read = {
            address: minor
            for address, driver in drivers.items()
            if driver == _NVIDIA and (minor := nvidia.device_minor(self._root, address)) is not None
        }
        kept = {
            address: minor
            for address, minor in self._minors.items()
            if drivers.get(address, _NVIDIA) == _NVIDIA and minor not in read.values()
        }
        self._minors = kept | read

    def _read(self, crd_needed: bool = True) -> Json:
        reply = self._api.request("GET", self._path, allow=(404,))
        if reply.status == 404 and crd_needed and not (reply.body.get("details") or {}).get("name"):
            remedy = "Install Koordinator, or set [koordinator] enabled = false."
            raise Refused(
                Reason.CRD_MISSING, f"The cluster serves no devices in {_VERSION}", remedy
            )
        self._known = {} if reply.status == 404 else reply.body
        return self._known

    def _apply(self, current: Json, wanted: policy.Wanted) -> None:
        metadata: Json = {
            "name": self._host,
            "labels": wanted.labels,
            "annotations": wanted.annotations,
        }
        if current:  # The resourceVersion makes this fail if koordlet has just taken it over.
            metadata["resourceVersion"] = current["metadata"]["resourceVersion"]
        if uid := self._nodes.node_metadata().get("uid"):
            owner = {"apiVersion": "v1", "kind": "Node", "name": self._host, "uid": uid}
            metadata["ownerReferences"] = [owner | {"controller": True}]
        body = {"apiVersion": _VERSION, "kind": "Device", "metadata": metadata}
        if not self._dry_run:
            path = f"{self._path}?fieldManager={FIELD_MANAGER}&force={str(bool(current)).lower()}"
            spec = {"spec": {"devices": wanted.devices}}
            self._known = self._api.request("PATCH", path, body | spec, APPLY).body
        self._report(Change(self.name, "set Device", self._host))


def _writers(document: Json) -> set[str]:
    entries = (document.get("metadata") or {}).get("managedFields") or ()
    return {e["manager"] for e in entries if "f:devices" in e.get("fieldsV1", {}).get("f:spec", {})}


def _metadata_differs(document: Json, wanted: policy.Wanted) -> bool:
    metadata = document["metadata"]
    held = {**(metadata.get("labels") or {}), **(metadata.get("annotations") or {})}
    values = wanted.labels | wanted.annotations
    return any(held.get(name) != values.get(name) for name in policy.OWN_METADATA)
