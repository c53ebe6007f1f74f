"""Puts the agent's share of a Hypervisor's status together, from the core and the features."""

import time
from dataclasses import replace
from typing import NamedTuple

from node_agent.documents import to_json
from node_agent.model import hypervisor as names
from node_agent.model.finding import Finding
from node_agent.model.hypervisor import DEPLOYED_GROUP, Hypervisor
from node_agent.model.lifecycle import Decommission
from node_agent.model.outcome import Verdict
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import timestamp
from node_agent.policy import schema, status, status_size
from node_agent.policy.doctor import audit
from node_agent.publish.publisher import DECOMMISSIONED, FeatureStatus, ObservedState

_IN_SYNC = Verdict(True, Reason.SYNCED, "The Hypervisor object is in sync.")


class Wanted(NamedTuple):
    """The status to write."""

    status: Json
    verdict: Verdict
    """What keeps the object from being in sync once that is written, if anything."""
    fits_schema: bool


class Contents:
    """Works out the status, for the publisher and for the `status` command."""

    def __init__(
        self, observed: ObservedState, features: FeatureStatus, with_placement: bool
    ) -> None:
        self._observed = observed
        self._features = features.parts
        self._with_placement = with_placement
        self.own_conditions = (*names.CORE_CONDITIONS, *features.conditions)

    def wanted(
        self,
        snapshot: Snapshot,
        current: Hypervisor,
        status_schema: Json | None = None,
        obstacle: Verdict | None = None,
        limit: int = status_size.MAX_BYTES,
    ) -> Wanted:
        dropped: set[str] = set()
        findings = self._findings(snapshot, current)
        fields = status.own_fields(snapshot, findings, current)
        decommissioned = snapshot.lifecycle.decommission is Decommission.DONE
        published = current.status.get("gpu") or {}
        parts = [part(snapshot, published) for part in self._features]
        for part in parts:
            fields["gpu"] |= to_json(part.fields)
        fields, too_large = status_size.fit(fields, limit)
        wanted = schema.fit(fields, status_schema, "status", dropped)
        problems = [*filter(None, (_outdated(current, dropped), obstacle, too_large))]
        verdict = _IN_SYNC
        if problems:
            verdict = replace(problems[0], message=" ".join(each.message for each in problems))
        verdicts: dict[str, Verdict | None] = {
            **snapshot.lifecycle.verdicts,
            **{name: each for part in parts for name, each in part.conditions.items()},
            names.DISCOVERED: status.discovery_verdict(snapshot),
            names.HEALTHY: status.health_verdict(snapshot.health),
            names.HYPERVISOR_SYNCED: verdict,
            names.AUDIT_PASSED: None if findings is None else audit.verdict(findings),
        }
        if self._with_placement:
            latest = self._observed.placement.value
            verdicts[names.PLACEMENT_SYNCED] = DECOMMISSIONED if decommissioned else latest
        held = status.conditions_named(current.status, self.own_conditions)
        wanted["conditions"] = status.conditions(verdicts, held, timestamp(time.time()))
        return Wanted(wanted, verdict, not dropped)

    def _findings(self, snapshot: Snapshot, current: Hypervisor) -> tuple[Finding, ...] | None:
        """Return all findings, or None to keep the published ones.

        They are kept while Placement's findings are unknown and the object may be showing them.
        """
        in_tree = self._observed.tree_findings.value
        if self._with_placement and in_tree is None:
            untried = self._observed.placement.value is None
            if untried or (status.reports_on_tree(current) and audit.verdict(snapshot.findings).ok):
                return None
        return (*snapshot.findings, *(in_tree or ()))


def _outdated(current: Hypervisor, dropped: set[str]) -> Verdict | None:
    if not dropped:
        return None
    if current.group == DEPLOYED_GROUP:
        remedy = (
            "node-agent generate crd-patch > patch.json && kubectl patch crd "
            f"hypervisors.{current.group} --type=json --patch-file=patch.json"
        )
    else:
        remedy = "node-agent generate crd | kubectl apply -f -"
    lacking = ", ".join(sorted(dropped))
    message = f"The CRD lacks {lacking}, so only the rest is published. Update it with `{remedy}`."
    return Verdict(False, "CRDOutdated", message)
