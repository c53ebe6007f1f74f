"""The service's log of what it sees and does. Nothing is said twice in a row."""

import logging
from collections.abc import Iterable, Mapping

from node_agent.model.finding import Code, Finding, Severity
from node_agent.model.outcome import Change
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor import audit
from node_agent.policy.health import transitions
from node_agent.policy.status import discovery_verdict

LOG = logging.getLogger(__name__)

_LOGGED_AS_HEALTH = (Code.GPU_UNHEALTHY, Code.GPU_DEGRADED)
_LEVELS = {Severity.ERROR: logging.ERROR, Severity.WARNING: logging.WARNING}


class ServiceLog:
    """Logs each fault, fence, finding and note once when it appears, and once when it clears."""

    def __init__(self, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._last_summary = ""
        self._announced: dict[str, str] = {}
        self._standing: dict[str, Mapping[str, tuple[int, str]]] = {}
        self._predicted: set[Change] = set()

    def snapshot(self, snapshot: Snapshot) -> None:
        verdict = discovery_verdict(snapshot)
        clean = verdict.reason == Reason.DISCOVERED
        self.summary(f"Found {verdict.message}", logging.INFO if clean else logging.WARNING)
        for change in transitions.since(self._announced, snapshot):
            transitions.note(self._announced, change.topic, change.summary)
            if change.reason:
                level = logging.WARNING if change.summary else logging.INFO
                fields = {"pci_address": change.address, "event": change.reason}
                LOG.log(
                    level, "%s", change.message, extra={"extra": fields}
                )  # As oslo.log wants it.
        notes = {note: (logging.WARNING, f"Cleared: {note}") for note in snapshot.health.notes}
        self._update("notes", notes)
        self._update("host", _lines(snapshot.findings))

    def tree_findings(self, findings: Iterable[Finding]) -> None:
        self._update("tree", _lines(findings))

    def summary(self, text: str, level: int) -> None:
        if text != self._last_summary:
            LOG.log(level, "%s", text)
        self._last_summary = text

    def change(self, change: Change) -> None:
        if not self._dry_run:
            LOG.info("%s", change)
        elif change not in self._predicted:  # Every resync finds the same to do again.
            self._predicted.add(change)
            LOG.info("Dry run, would write to %s", change)

    def _update(self, kind: str, lines: Mapping[str, tuple[int, str]]) -> None:
        """`lines` has what stands now, each with its level and the line that says it is over."""
        earlier = self._standing.get(kind, {})
        self._standing[kind] = lines
        for line, (_, cleared) in earlier.items():
            if line not in lines:
                LOG.info("%s", cleared)
        for line, (level, _) in lines.items():
            if line not in earlier:
                LOG.log(level, "%s", line)


def _lines(findings: Iterable[Finding]) -> dict[str, tuple[int, str]]:
    return {
        str(finding): (_LEVELS[finding.severity], f"Cleared {finding.code.name}: {finding.message}")
        for finding in audit.problems(findings)
        if finding.code not in _LOGGED_AS_HEALTH
    }
