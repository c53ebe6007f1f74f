"""Reads what the Placement rules need, and as little of it as will do."""

import time
from collections.abc import Iterable

from node_agent.clients.placement import PlacementClient
from node_agent.model.finding import Code, Finding, ordered
from node_agent.model.provider import Provider
from node_agent.policy.doctor import placement as rules
from node_agent.policy.doctor.subject import Subject

_TRUSTED_SECONDS = 900.0


class TreeAuditor:
    """A new allocation moves its provider's generation. A released one does not."""

    def __init__(self, client: PlacementClient) -> None:
        self._client = client
        self._known: dict[tuple[str, int], dict[str, int]] = {}
        self._expiry = 0.0

    def audit(
        self, subject: Subject, name: str, root: Provider | None, children: Iterable[Provider]
    ) -> tuple[Finding, ...]:
        if root is None:
            return ordered(rules.check(subject, rules.TreeView(name, root_exists=False)))
        stocked = tuple(each for each in children if each.inventories)
        cached = any(self._known.values())
        if time.monotonic() > self._expiry:
            self._expiry, cached = time.monotonic() + _TRUSTED_SECONDS, False
            self._forget_allocated()
        findings = self._check(subject, root, stocked)
        if cached and any(each.code is Code.ALLOCATION_MISMATCH for each in findings):
            self._forget_allocated()
            findings = self._check(subject, root, stocked)
        return findings

    def _forget_allocated(self) -> None:
        self._known = {key: found for key, found in self._known.items() if not found}

    def _check(
        self, subject: Subject, root: Provider, children: tuple[Provider, ...]
    ) -> tuple[Finding, ...]:
        known = {}
        for child in children if subject.libvirt else ():
            key = child.uuid, child.generation
            known[key] = self._known[key] if key in self._known else self._client.allocations(child)
        self._known = known
        allocations = {uuid: found for (uuid, _), found in known.items()}
        return ordered(rules.check(subject, rules.TreeView(root.name, children, allocations)))
