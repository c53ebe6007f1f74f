"""Reads the provider tree for a fence, while that fence is still being saved."""

import time

from node_agent.model.provider import TreeLedger
from node_agent.publish.placement.tree import Tree
from node_agent.state import locks
from node_agent.state.store import Store

_FRESH_SECONDS = 0.1


class ReadAhead:
    """One early reading, which can stand in for the one with which the next pass would begin."""

    def __init__(self, tree: Tree, store: Store) -> None:
        self._tree = tree
        self._store = store
        self._ledger: TreeLedger | None = None
        self._fresh_until = 0.0

    def read(self, root_uuid: str) -> None:
        with self._store.exclusively(locks.PLACEMENT):
            ledger = self._store.read().trees.get(root_uuid)
            self._tree.relist(root_uuid)
        self._ledger = ledger
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def take(self, ledger: TreeLedger) -> bool:
        """Use the reading up, and return whether it is fresh.

        If the ledger has changed since, a command has written, and the reading lacks its work.
        """
        is_fresh = time.monotonic() < self._fresh_until and ledger == self._ledger
        self._fresh_until = 0.0
        return is_fresh
