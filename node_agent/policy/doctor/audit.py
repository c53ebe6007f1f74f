"""Runs the rules and summarises their findings."""

from collections.abc import Iterable, Iterator, Sequence

from node_agent.model.finding import Code, Finding, Severity, ordered
from node_agent.model.outcome import Verdict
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


def audit_host(context: AuditContext, of_features: Iterable[Finding] = ()) -> tuple[Finding, ...]:
    """Run every rule that does not need Placement, and add the features' findings."""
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
    found = [finding for rule in rules for finding in rule(context)]
    return ordered(causes.reduce(context, (*found, *of_features)))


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
