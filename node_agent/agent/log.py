"""The service's log of what it sees and does. Nothing is said twice in a row."""

import logging

from node_agent.agent.finding_log import FindingLog
from node_agent.agent.health_log import HealthLog
from node_agent.model.outcome import Change
from node_agent.model.snapshot import Snapshot
from node_agent.policy.status import discovery_verdict

LOG = logging.getLogger(__name__)


class ServiceLog:
    def __init__(self, dry_run: bool) -> None:
        self._dry_run = dry_run
        self._findings = FindingLog()
        self._health = HealthLog()
        self._last_summary = ""
        self._foretold: set[Change] = set()

    def look(self, snapshot: Snapshot) -> None:
        LOG.debug("Scanned the host")
        verdict = discovery_verdict(snapshot)
        clean = verdict.reason == "Discovered"
        self.summary(f"Found {verdict.message}", logging.INFO if clean else logging.WARNING)
        self._health.update(snapshot.health)
        self._findings.update(snapshot.findings)

    def summary(self, text: str, level: int) -> None:
        if text != self._last_summary:
            LOG.log(level, "%s", text)
        self._last_summary = text

    def change(self, change: Change) -> None:
        if not self._dry_run:
            LOG.info("%s", change)
        elif change not in self._foretold:  # Every resync finds the same to do again.
            self._foretold.add(change)
            LOG.info("Dry run, would write to %s", change)
