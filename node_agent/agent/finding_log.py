"""Logs each finding once when it appears, and once when it clears."""

import logging
from collections.abc import Iterable

from node_agent.model.finding import Code, Finding, Severity
from node_agent.policy.doctor import audit

LOG = logging.getLogger(__name__)


_LOGGED_AS_HEALTH = (Code.GPU_UNHEALTHY, Code.GPU_DEGRADED)


class FindingLog:
    def __init__(self) -> None:
        self._standing: list[Finding] = []

    def update(self, findings: Iterable[Finding]) -> None:
        before, self._standing = (
            self._standing,
            [each for each in audit.problems(findings) if each.code not in _LOGGED_AS_HEALTH],
        )
        for each in before:
            if each not in self._standing:
                LOG.info("Cleared %s: %s", each.code.name, each.message)
        for each in self._standing:
            if each not in before:
                level = logging.ERROR if each.severity is Severity.ERROR else logging.WARNING
                LOG.log(level, "%s", each)
