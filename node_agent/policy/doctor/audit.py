"""Runs the rules and summarises their findings."""

from collections.abc import Iterable, Iterator, Sequence

from node_agent.model.finding import Code, Finding, Severity, ordered
from node_agent.model.gpu import Health
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.policy import vendors
from node_agent.policy.doctor import (
    aliases,
    causes,
    cleaning,
    drivers,
    guests,
    health,
    passthrough,
    releases,
    specs,
    vendor_vfio,
    vgpu,
)
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.topology import links
from node_agent.status import PublishedFinding

# Two sources that are read one after the other disagree for a moment after every change.
_SETTLING_SECONDS = {
    Code.VFIO_NODE_MISSING: 5,
    Code.LIBVIRT_DIFFERS: 5,
    Code.GUEST_MDEV_MISSING: 5,
    Code.MDEV_NOT_RUNNING: 5,
    Code.DEVICE_OPEN_ON_HOST: 30,
    Code.CLEANING_UNATTENDED: 120,
    Code.PROVIDER_MISSING: 120,
    Code.PROVIDER_OVERSTOCKED: 120,
    Code.ALLOCATION_MISMATCH: 120,
}


def audit_host(context: AuditContext) -> tuple[Finding, ...]:
    """Run every rule that does not need Placement."""
    rules = (
        health.check,
        passthrough.check,
        drivers.check,
        vgpu.check,
        vendor_vfio.check,
        specs.check,
        aliases.check,
        releases.check,
        guests.check,
        cleaning.check,
        _files,
        _two_owners,
        _unchecked,
    )
    return ordered(causes.reduce(context, (each for rule in rules for each in rule(context))))


def _files(context: AuditContext) -> Iterator[Finding]:
    yield from vendors.findings(context.host)
    if context.host.saved_links and (problem := links.of(context.host).problem):
        remedy = "Save `nvidia-smi topo -m` again while the driver has all the cards."
        yield Finding(Code.NVLINK_FILE_INVALID, None, problem, remedy)


def _two_owners(context: AuditContext) -> Iterator[Finding]:
    for address, card in context.snapshot.usage.cards.items():
        if len(card.owners) > 1:
            names = " and ".join(owner.name for owner in card.owners)
            remedies = ", or ".join(owner.remedy for owner in card.owners if owner.remedy)
            message = f"{address} would be offered by {names}, so no plugin offers it."
            remedy = f"Either {remedies}, or switch a plugin off."
            if all(owner.in_placement for owner in card.owners):
                message = f"{address} is offered by {names}, so two guests can be given it."
                remedy = f"Either {remedies}."
            yield Finding(Code.GPU_HAS_TWO_OWNERS, address, message, remedy)


def _unchecked(context: AuditContext) -> Iterator[Finding]:
    if context.host.nova.absent:
        message = "No nova.conf was found, so Nova's configuration was not checked."
        yield Finding(
            Code.NOVA_NOT_CHECKED, None, message, "If Nova runs here, set [nova] config_files."
        )
    if context.builds or context.config_is_whole:
        for gpu in context.gpus:
            why_not = context.snapshot.offering.why_not.get(gpu.address)
            if why_not and not (context.passed_through(gpu) or context.is_cyborgs(gpu.address)):
                message = f"{gpu.address} is not offered: {why_not}."
                remedy = "If that is not intended, see `node-agent generate nova-conf`."
                yield Finding(Code.GPU_NOT_OFFERED, gpu.address, message, remedy)


class Settling:
    """A filter that holds a new finding back until it has persisted. The first audit is exempt."""

    def __init__(self) -> None:
        self._since: dict[Finding, float] | None = None

    def filter(self, findings: Iterable[Finding], now: float) -> tuple[Finding, ...]:
        earlier = self._since
        self._since = {
            each: float("-inf") if earlier is None else earlier.get(each, now) for each in findings
        }
        return tuple(
            each
            for each, since in self._since.items()
            if now - since >= _SETTLING_SECONDS.get(each.code, 0)
        )


def past_grace(snapshot: Snapshot) -> list[Finding]:
    """Return the findings, without GPU_OFF_BUS for a card that may only be resetting."""
    faulty = {a for a, gpu in snapshot.health.gpus.items() if gpu.health is Health.UNHEALTHY}
    return [f for f in snapshot.findings if f.code is not Code.GPU_OFF_BUS or f.device in faulty]


def problems(findings: Iterable[Finding]) -> list[Finding]:
    return [each for each in ordered(findings) if each.severity is not Severity.INFO]


def tally(severities: Sequence[Severity]) -> str:
    errors, warnings = severities.count(Severity.ERROR), severities.count(Severity.WARNING)
    return f"{counted(errors, 'error')}, {counted(warnings, 'warning')}."


def verdict(findings: Iterable[Finding]) -> Verdict:
    found = problems(findings)
    message = " ".join((tally([each.severity for each in found]), *map(str, found)))
    if found and found[0].severity is Severity.ERROR:
        return Verdict(False, found[0].code.name, message)
    return Verdict(True, "PassedWithWarnings" if found else "Passed", message)


def describe(finding: Finding) -> PublishedFinding:
    return PublishedFinding(
        code=finding.code.name,
        severity=finding.severity,
        device=str(finding.device) if finding.device else None,
        message=finding.message,
        remedy=finding.remedy,
    )
