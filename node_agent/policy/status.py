"""The agent's share of a Hypervisor's status."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from node_agent.documents import to_json
from node_agent.model.finding import Finding
from node_agent.model.health import HostHealth
from node_agent.model.host import Host
from node_agent.model.hypervisor import AUDIT_PASSED, DEPLOYED_GROUP, Hypervisor
from node_agent.model.lifecycle import Decommission
from node_agent.model.outcome import Verdict
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted, one_line
from node_agent.model.virt import LibvirtStatus
from node_agent.policy import describe, published, traits
from node_agent.policy.doctor import audit
from node_agent.policy.doctor.placement import TREE_CODES
from node_agent.policy.health import report
from node_agent.status import GpuDevice

_DEVICE_BY_TRAIT = {traits.VGPU_CAPABLE: "vgpu", traits.PASSTHROUGH_CAPABLE: "pci-passthrough"}
_MESSAGE_LIMIT = 2000
_FINDINGS_LIMIT = 50
_OTHERS_LIMIT = 3


def own_fields(snapshot: Snapshot, findings: Iterable[Finding] | None, current: Hypervisor) -> Json:
    """Return the agent's status fields. A failed source with no last value keeps the object's."""
    details = describe.details(snapshot)
    details.traits = sorted(snapshot.root_traits)
    if snapshot.lifecycle.decommission is Decommission.DONE:
        details.fences = []
    details.findings = [*map(audit.describe, audit.problems(findings or ())[:_FINDINGS_LIMIT])]
    kept_names = ["findings"] if findings is None else []
    if _never_answered(snapshot.host):
        kept_names += ("libvirt", "guests")
    earlier = current.status.get("gpu") or {}
    kept = {name: earlier[name] for name in kept_names if name in earlier}
    devices = to_json(_devices(snapshot, current))
    fields: Json = {"gpuDevices": devices, "gpu": to_json(details) | kept}
    # On kvm.cloud.sap the field is kvm-node-agent's, and Cortex would block migrations by it.
    if current.group != DEPLOYED_GROUP:
        fields["domainCapabilities"] = _domain_capabilities(snapshot, current)
    return fields


def _never_answered(host: Host) -> bool:
    return host.libvirt.view is None and host.libvirt.status is not LibvirtStatus.OFF


def _devices(snapshot: Snapshot, current: Hypervisor) -> list[GpuDevice]:
    """Return `gpuDevices`. A card that cannot be identified now keeps its published entry."""
    devices = describe.gpu_devices(snapshot.host, snapshot.health)
    for address in snapshot.host.hardware.unidentified:
        if earlier := published.device_at(current.status, address):
            describe.set_health(earlier, snapshot.health.gpus.get(address))
            devices[address] = earlier
    return [devices[address] for address in sorted(devices)]


def _domain_capabilities(snapshot: Snapshot, current: Hypervisor) -> Json:
    view = snapshot.host.libvirt.view
    earlier = current.status.get("domainCapabilities") or {}
    if view:
        fields = describe.domain_capabilities(view)
    elif _never_answered(snapshot.host):
        fields = dict(earlier)
    else:
        fields = {"supportedDevices": earlier.get("supportedDevices", [])}
    others = [d for d in fields.get("supportedDevices", ()) if d not in _DEVICE_BY_TRAIT.values()]
    own = [device for trait, device in _DEVICE_BY_TRAIT.items() if trait in snapshot.root_traits]
    return fields | {"supportedDevices": others + own}


def discovery_verdict(snapshot: Snapshot) -> Verdict:
    host = snapshot.host
    found = counted(len(host.gpus), "GPU")
    summary = f"{found}: {describe.model_summary(host)}." if host.gpus else f"{found}."
    warnings = snapshot.warnings
    message = " ".join((summary, *(warning.rstrip(".") + "." for warning in warnings)))
    if host.sysfs_problem:
        return Verdict(False, "SysfsUnreadable", message)
    if host.hardware.unidentified:
        return Verdict(False, "DeviceUnreadable", message)
    if host.libvirt.problem:
        return Verdict(False, host.libvirt.status.value, message)
    return Verdict(True, "DiscoveredWithWarnings" if warnings else Reason.DISCOVERED, message)


def health_verdict(health: HostHealth) -> Verdict:
    """Name only a few of the vendors' other devices, so that the message has room for the GPUs."""
    others = [one_line(each, 300) for each in health.others[:_OTHERS_LIMIT]]
    if more := len(health.others) - len(others):
        others.append(f"The vendor files call {counted(more, 'more device')} Unhealthy.")
    return report.verdict(replace(health, others=tuple(others)))


def conditions_named(status: Mapping[str, Any], names: Collection[str]) -> dict[str, Json]:
    listed = status.get("conditions") or ()
    return {each["type"]: each for each in listed if each.get("type") in names}


def reports_on_tree(current: Hypervisor) -> bool:
    """Whether the object's audit condition has failed for a finding about the provider tree."""
    reason = conditions_named(current.status, [AUDIT_PASSED]).get(AUDIT_PASSED, {}).get("reason")
    return any(reason == code.name for code in TREE_CODES)


def conditions(
    verdicts: Mapping[str, Verdict | None],
    earlier: Mapping[str, Json],
    now: str,
    limit: int = _MESSAGE_LIMIT,
) -> list[Json]:
    """Turn verdicts into conditions. A verdict of None leaves its earlier condition unchanged."""
    result = []
    for kind, verdict in sorted(verdicts.items()):
        last = earlier.get(kind)
        if verdict:
            status = "Unknown" if verdict.ok is None else str(verdict.ok)
            since = last["lastTransitionTime"] if last and last["status"] == status else now
            result.append(
                {
                    "type": kind,
                    "status": status,
                    "reason": verdict.reason,
                    "message": one_line(verdict.message, limit),
                    "lastTransitionTime": since,
                }
            )
        elif last:
            result.append(last)
    return result


def differences(wanted: Json, current: Hypervisor, own_conditions: Collection[str]) -> list[str]:
    """Return the names of the fields and conditions that applying `wanted` would change."""
    changed = []
    for name, value in wanted.items():
        held = current.status.get(name)
        if name == "domainCapabilities":  # Others may set its other keys.
            held = {key: (held or {}).get(key) for key in value}
        if name != "conditions" and held != value:
            changed.append(name)
    held_conditions = conditions_named(current.status, own_conditions)
    for kind, condition in conditions_named(wanted, own_conditions).items():
        if not condition.items() <= held_conditions.pop(kind, {}).items():
            changed.append(kind)
    return changed + list(held_conditions)
