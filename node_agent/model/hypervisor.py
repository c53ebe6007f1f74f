"""The Kubernetes Hypervisor object."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from node_agent.model.errors import BadInput
from node_agent.model.outcome import Verdict
from node_agent.model.text import nearest, one_line

DEPLOYED_GROUP = "kvm.cloud.sap"
DOCUMENTED_GROUP = "hypervisor.c5c3.io"
API_GROUPS = (DEPLOYED_GROUP, DOCUMENTED_GROUP)
"""The groups that may serve the object, in order of preference."""

DISCOVERED = "GPUDiscovered"
PLACEMENT_SYNCED = "GPUPlacementSynced"
HYPERVISOR_SYNCED = "GPUHypervisorSynced"
AUDIT_PASSED = "GPUAuditPassed"
HEALTHY = "GPUHealthy"
CORE_CONDITIONS = (AUDIT_PASSED, DISCOVERED, HEALTHY, HYPERVISOR_SYNCED, PLACEMENT_SYNCED)
MESSAGE_LIMIT = 32768

# Features set these, and other features and the operator's gates read them.
ONBOARDED = "GPUOnboarded"
EVICTABLE = "GPUEvictable"
DECOMMISSIONED = "GPUDecommissioned"
LAYOUT_APPLIED = "GPULayoutApplied"

OWN_PREFIX = "node-agent.c5c3.io/"
FENCE_ANNOTATION = f"{OWN_PREFIX}fence"
UNFENCE_ANNOTATION = f"{OWN_PREFIX}unfence"
SHAPES_ANNOTATION = f"{OWN_PREFIX}shapes"
AS_OF_ANNOTATION = f"{OWN_PREFIX}as-of"
"""When `status` has printed the object. An object in a cluster has a Lease instead."""
ZONE_LABEL = "topology.kubernetes.io/zone"


@dataclass(frozen=True, slots=True)
class Hypervisor:
    """The parts of a Hypervisor object that the agent reads."""

    group: str
    name: str
    resource_version: str
    custom_traits: tuple[str, ...]
    terminating: bool
    status: Mapping[str, Any]
    applied_fields: frozenset[str]
    """The status fields that the agent's field manager holds."""
    uid: str | None = None
    fence_annotation: str | None = None
    maintenance: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """The labels that have the agent's prefix."""
    unfence_annotation: str | None = None
    shapes_annotation: str | None = None

    @property
    def key(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def provider_uuid(self) -> str | None:
        return self.status.get("hypervisorId") or None

    @property
    def spec_is_frozen(self) -> bool:
        return self.terminating and self.group == DEPLOYED_GROUP

    @property
    def onboarding(self) -> str | None:
        """An id for the onboarding that the operator is running, or None if it runs none."""
        for each in self.status.get("conditions") or ():
            running = each.get("status") == "True" and each.get("reason") != "Aborted"
            if each.get("type") == "Onboarding" and running:
                return f"{self.uid} {each.get('lastTransitionTime')}"
        return None


@dataclass(frozen=True, slots=True)
class StatusPart:
    """What a feature adds to the status: fields of `status.gpu`, and conditions."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    conditions: Mapping[str, Verdict | None] = field(default_factory=dict)
    """A verdict of None is not known yet, and leaves its condition unchanged."""


def no_such_host(name: str, names: Iterable[str]) -> BadInput:
    remedy = nearest(name, names) or "See the names in `node-agent fleet`."
    return BadInput("NoSuchHost", f"There is no Hypervisor {one_line(name)}", remedy)
