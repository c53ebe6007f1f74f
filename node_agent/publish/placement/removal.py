"""Takes the agent's own work, or what Nova leaves behind, out of Placement."""

import functools
from collections.abc import Callable, Collection, Sequence

from node_agent.clients.failures import retry_when_stale
from node_agent.model.provider import Provider
from node_agent.model.text import listed
from node_agent.publish.placement.root import RootFinder
from node_agent.publish.placement.tree import Tree
from node_agent.publish.placement.tree_update import TreeUpdate
from node_agent.state import locks
from node_agent.state.store import Store


class Removal:
    """The publisher's writes that follow no snapshot. Each leaves the cached tree empty."""

    def __init__(
        self,
        tree: Tree,
        finder: RootFinder,
        store: Store,
        new_update: Callable[[Provider], TreeUpdate],
    ) -> None:
        self._tree = tree
        self._finder = finder
        self._store = store
        self._new_update = new_update

    def withdraw(self, delete_providers: bool, lift_fences: bool) -> list[str]:
        """Undo the agent's changes in every tree, and return notes on what remains."""
        roots = list(self._store.read().trees)
        if delete_providers and (named := self._finder.by_exact_name(self._finder.name)):
            roots.append(named.uuid)
        notes = self._on_each_tree(roots, lambda update: update.undo(delete_providers, lift_fences))
        # Nothing follows the fences from here on, so one with a guest on it will not last.
        if not lift_fences and (fenced := self._store.read().history.fenced):
            notes.append(
                f"Nothing keeps up the fences on {listed(sorted(fenced))} any more. What a guest "
                "leaves there becomes schedulable"
            )
        return notes

    def remove_stale(self, root_uuid: str, uuids: Collection[str], delete: bool) -> None:
        self._on_each_tree([root_uuid], lambda update: update.remove_stale(uuids, delete))

    def _on_each_tree(self, roots: Sequence[str], step: Callable[[TreeUpdate], None]) -> list[str]:
        def attempt(root_uuid: str) -> list[str]:
            self._tree.load(root_uuid)
            update = self._new_update(self._tree.root or Provider(root_uuid, ""))
            step(update)
            return update.notes

        notes: list[str] = []
        with self._store.exclusively(locks.PLACEMENT):
            for uuid in dict.fromkeys(roots):
                # Each attempt reads the tree, so there is nothing to forget between two.
                notes += retry_when_stale(functools.partial(attempt, uuid), lambda: None)
        self._tree.load(None)
        return notes
