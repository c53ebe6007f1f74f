"""`discover` and `doctor`: the operations that answer from the current snapshot."""

from collections.abc import Iterable

from node_agent.agent.agent import Agent
from node_agent.agent.routes import Arguments, route
from node_agent.documents import Document, convert, to_json
from node_agent.host.sysroot import LIVE, origin_of
from node_agent.model.finding import Code, Finding, ordered
from node_agent.model.plain_json import Json
from node_agent.model.snapshot import Snapshot
from node_agent.policy import describe
from node_agent.policy.doctor import audit, settling
from node_agent.policy.doctor import placement as tree_rules
from node_agent.policy.doctor.context import AuditContext
from node_agent.state import locks
from node_agent.status import FindingStatus, GpuDetails, GpuDevice


class Inventory(Document, omit_defaults=True):
    """The host's GPUs, and all else that is known of it."""

    gpu_devices: list[GpuDevice]
    gpu: GpuDetails
    warnings: list[str]
    domain_capabilities: Json | None = None
    node_devices: list[Json] | None = None


class Findings(Document):
    """All of doctor's findings, the worst first."""

    findings: list[FindingStatus]


@route("GET", "/v1/gpus")
def gpus(agent: Agent, arguments: Arguments) -> Inventory:
    """List the GPUs."""
    snapshot = agent.snapshot()
    host = snapshot.host
    view = host.libvirt.view
    # A live kernel log's problem is left out: reading it mostly needs root, and this does not.
    is_replay = origin_of(agent.settings.discovery.sysroot) != LIVE
    log = host.signals.log.problem if host.signals.log and is_replay else None
    dcgm = host.signals.dcgm.problem if host.signals.dcgm else None
    files = (finding.message for finding in host.vendor.findings)
    return Inventory(
        list(describe.gpu_devices(host, snapshot.health).values()),
        describe.details(snapshot),
        [*snapshot.warnings, *filter(None, [log, dcgm]), *files],
        describe.domain_capabilities(view) if view else None,
        describe.node_devices(view) if view else None,
    )


@route("GET", "/v1/findings")
def findings(agent: Agent, arguments: Arguments) -> Findings:
    """Audit the host."""
    in_placement = list(findings_in_placement(agent, agent.snapshot()))
    # Placement also tells which cards are Cyborg's, so the snapshot is taken after reading it.
    snapshot = agent.snapshot()
    state_path = agent.settings.state_path
    changing = [c for c in settling.being_changed(snapshot) if locks.is_card_locked(state_path, c)]
    found = ordered(
        finding
        for finding in (*snapshot.all_findings, *in_placement)
        if not settling.may_come_of(finding, changing)
    )
    return Findings([convert(to_json(audit.describe(finding)), FindingStatus) for finding in found])


def findings_in_placement(agent: Agent, snapshot: Snapshot) -> Iterable[Finding]:
    settings = agent.settings
    if not settings.placement.enabled:
        return _not_checked("Placement is switched off.", "Set [placement] enabled = true.")
    if snapshot.lifecycle.decommission:
        return _not_checked(
            "The host is decommissioned.", "Run `node-agent onboard` to use it again."
        )
    reading = agent.observed.tree.value
    if reading is None or reading.error:
        reading = agent.scanner.reread(allocations=True).placement
    if reading is None:
        return _not_checked("[placement] auth_type is not set.", "Give it the credentials.")
    if reading.error or reading.tree is None:
        return _not_checked(str(reading.error), "Then run doctor again.")
    context = AuditContext(snapshot, settings.placement.builds_tree, settings.nova.other_aliases)
    return tree_rules.check(context, reading.tree)


def _not_checked(cause: str, remedy: str) -> list[Finding]:
    message = f"Providers and allocations were not checked. {cause}"
    return [Finding(Code.PLACEMENT_NOT_CHECKED, None, message, remedy)]
