"""Shares each fresh reading of the provider tree, and what the doctor's rules find in it."""

import time
from dataclasses import replace

from node_agent.model.errors import AgentError
from node_agent.model.finding import Code, ordered
from node_agent.model.provider import ProviderTree, TreeReading
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Topic
from node_agent.policy.doctor import placement as tree_rules
from node_agent.policy.doctor import settling
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.forecast import to_be_reopened
from node_agent.publish.placement.reader import AllocationCache
from node_agent.publish.publisher import ObservedState


class TreeAudit:
    """Adds the allocations to a tree, checks it, and tells the rest of the agent."""

    def __init__(
        self,
        allocations: AllocationCache,
        observed: ObservedState,
        builds_tree: bool,
        waits_for_nova: bool,
    ) -> None:
        self._allocations = allocations
        self._observed = observed
        self._builds_tree = builds_tree
        in_passing = (Code.PROVIDER_MISSING, Code.ALLOCATION_MISMATCH)
        self._settling = settling.Settling(in_passing if waits_for_nova else ())

    def run(self, snapshot: Snapshot, tree: ProviderTree) -> set[object]:
        """Audit the tree, and return what Nova has yet to report in it."""
        if Topic.GUESTS not in snapshot.usage.unknown:
            tree = self._allocations.fill(snapshot, tree)
        elif earlier := self._last_tree:  # New allocations are useless without the guests.
            tree = replace(tree, allocations=earlier.allocations, root_usage=earlier.root_usage)
        self._observed.tree.set(TreeReading(tree))
        found = ordered(tree_rules.check(AuditContext(snapshot, self._builds_tree), tree))
        settled = self._settling.filter(found, time.monotonic(), settling.in_flux(snapshot))
        self._observed.tree_findings.set(settled)
        missing = [finding for finding in found if finding.code is Code.PROVIDER_MISSING]
        root = () if tree.root else (tree.name,)
        return {*missing, *root, *to_be_reopened(snapshot, tree)}

    def note_failure(self, error: AgentError) -> None:
        """Keep the last tree, and mark it as one that cannot be read any more."""
        self._observed.tree.set(TreeReading(self._last_tree, error))

    @property
    def _last_tree(self) -> ProviderTree | None:
        reading = self._observed.tree.value
        return reading.tree if reading else None
