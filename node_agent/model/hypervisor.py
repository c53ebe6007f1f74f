"""The Kubernetes Hypervisor object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DEPLOYED_GROUP = "kvm.cloud.sap"
DOCUMENTED_GROUP = "hypervisor.c5c3.io"
API_GROUPS = (DEPLOYED_GROUP, DOCUMENTED_GROUP)
"""In order of preference."""

DISCOVERED = "GPUDiscovered"
PLACEMENT_SYNCED = "GPUPlacementSynced"
HYPERVISOR_SYNCED = "GPUHypervisorSynced"
AUDIT_PASSED = "GPUAuditPassed"
HEALTHY = "GPUHealthy"
OWN_CONDITIONS = (AUDIT_PASSED, DISCOVERED, HEALTHY, HYPERVISOR_SYNCED, PLACEMENT_SYNCED)

FENCE_ANNOTATION = "node-agent.c5c3.io/fence"


@dataclass(frozen=True, slots=True)
class Hypervisor:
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

    @property
    def key(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def provider_uuid(self) -> str | None:
        return self.status.get("hypervisorId") or None
