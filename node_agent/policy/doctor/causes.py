"""Reduces a card's findings to their cause, so that one cause gives one finding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from node_agent.model.finding import Code, Finding
from node_agent.model.health import BY_FINDING
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed
from node_agent.policy.doctor.context import AuditContext

_NO_MDEVS = {
    Code.GUEST_MDEV_MISSING,
    Code.MDEV_NOT_RUNNING,
    Code.GPU_NOT_OFFERED,
    Code.PROVIDER_MISSING,
}
_NO_VFS = _NO_MDEVS | {
    *(Code.MDEV_DEFINITION_ORPHANED, Code.GUEST_DEVICE_MISSING, Code.PROVIDER_DEVICE_GONE),
    *(Code.ALIAS_UNMATCHED, Code.MDEV_ADDRESS_UNKNOWN),
}
_EXPLAINS = {
    Code.VFS_DISABLED: _NO_VFS,
    Code.VFS_WITHOUT_VGPU: _NO_MDEVS | {Code.MDEV_TYPE_UNSUPPORTED, Code.DEVICE_ON_WRONG_DRIVER},
    Code.MDEV_TYPE_UNSUPPORTED: _NO_MDEVS,
    Code.MDEV_ON_VENDOR_VFIO: _NO_MDEVS,
    Code.MDEV_TYPE_UNAVAILABLE: _NO_MDEVS,
    Code.GPU_OFFERED_TWICE: {Code.DEVICE_ON_WRONG_DRIVER, Code.DEVICE_OPEN_ON_HOST},
    Code.PF_AND_VFS_MATCHED: {Code.PASSTHROUGH_PF_HAS_VFS},
}
_GONE_EXPLAINS = _NO_VFS | {Code.LIBVIRT_DIFFERS, Code.DEVICE_SPEC_UNMATCHED}
_STOPS_NOVA = (
    "Until then, do not restart nova-compute: it starts every defined mdev, and stops if that "
    "fails."
)


def reduce(
    context: AuditContext, findings: Iterable[Finding], known: Sequence[Finding] = ()
) -> list[Finding]:
    """Drop each finding that another explains. `known` are causes that are reported elsewhere."""
    found = _without_stated_effects(context, list(findings), known)
    causes: dict[tuple[PciAddress | None, Code], set[Code]] = {
        (each.device, each.code): explained
        for each in (*known, *found)
        if each.device and (explained := _explained_by(context, each))
    }

    def is_explained(finding: Finding) -> bool:
        return any(
            device == finding.device and finding.code in codes
            for (device, _), codes in causes.items()
        )

    kept: dict[object, Finding] = {}
    for each in (finding for finding in found if not is_explained(finding)):
        if codes := causes.get((each.device, each.code)):
            effects = {f.code for f in found if f.device == each.device and f.code in codes}
            # Several lines of nova.conf may need the same VFs.
            key = (each.device, each.code) if each.code is Code.VFS_DISABLED else each
            kept.setdefault(key, _with_effects(context, each, effects))
        else:
            kept[each] = each
    return list(kept.values())


def _without_stated_effects(
    context: AuditContext, found: Sequence[Finding], known: Sequence[Finding]
) -> list[Finding]:
    """Drop what a feature's finding says that it explains. That then fences in their place."""
    causes = [finding for finding in (*known, *found) if finding.explains]
    kept = []
    for finding in found:
        if any(_follows_from(finding, cause) for cause in causes):
            continue
        card = context.snapshot.usage.cards.get(finding.device) if finding.device else None
        if finding.explains and card and set(card.fences) <= {BY_FINDING}:
            effects = [other for other in found if _follows_from(other, finding)]
            finding = replace(finding, stops_guests=any(other.stops_guests for other in effects))
        kept.append(finding)
    return kept


def _follows_from(finding: Finding, cause: Finding) -> bool:
    is_about_it = None in (cause.device, finding.device) or cause.device == finding.device
    return is_about_it and finding.code in cause.explains


def _explained_by(context: AuditContext, finding: Finding) -> set[Code]:
    if finding.code is Code.GPU_UNHEALTHY and finding.device not in context.host.hardware.addresses:
        return _GONE_EXPLAINS
    return _EXPLAINS.get(finding.code, set())


def _with_effects(context: AuditContext, cause: Finding, effects: set[Code]) -> Finding:
    assert cause.device
    if effects & {Code.GUEST_MDEV_MISSING, Code.GUEST_DEVICE_MISSING}:
        guests = listed(context.guests_of(cause.device), 8)
        cause = replace(cause, message=f"{cause.message} These guests need it: {guests}.")
    if effects & {Code.MDEV_DEFINITION_ORPHANED, Code.MDEV_NOT_RUNNING}:
        cause = replace(cause, remedy=f"{cause.remedy} {_STOPS_NOVA}")
    return cause
