"""Rechecks a card's providers for its fence, while that fence is still being saved."""

import time
from collections.abc import Set
from typing import NamedTuple

from node_agent.model.provider import TreeLedger
from node_agent.publish.placement.tree import Tree
from node_agent.state import locks
from node_agent.state.store import Store

_FRESH_SECONDS = 0.1


class _Reading(NamedTuple):
    uuids: Set[str]
    has_listed: bool
    ledger: TreeLedger | None
    fresh_until: float

    def is_fresh(self, ledger: TreeLedger) -> bool:
        # A changed ledger means that a command has written to Placement since this reading.
        return time.monotonic() < self.fresh_until and ledger == self.ledger


class ReadAhead:
    """One early reading, which can stand in for the one with which the fence would begin."""

    def __init__(self, tree: Tree, store: Store) -> None:
        self._tree = tree
        self._store = store
        self._early: _Reading | None = None

    def read(self, root_uuid: str, uuids: Set[str]) -> None:
        with self._store.exclusively(locks.PLACEMENT):
            ledger = self._store.read().trees.get(root_uuid)
            has_listed = self._tree.recheck(root_uuid, uuids)
        self._early = _Reading(uuids, has_listed, ledger, time.monotonic() + _FRESH_SECONDS)

    def recheck(self, root_uuid: str, uuids: Set[str], ledger: TreeLedger) -> bool:
        """Recheck the providers as `Tree.recheck` does, unless a fresh early reading has them."""
        early = self._early
        self._early = None
        if early and early.is_fresh(ledger) and (early.has_listed or uuids == early.uuids):
            return early.has_listed
        return self._tree.recheck(root_uuid, uuids)
