"""Lets a service that starts again take up the tree where it has left it."""

from collections.abc import Mapping, Set

from node_agent.model.provider import TreeLedger
from node_agent.publish.placement.reader import AllocationCache
from node_agent.publish.placement.tree import Tree
from node_agent.state.tree_copy import TreeCopyFile


class Resumption:
    """Keeps a copy of the tree and its allocations in the state directory."""

    def __init__(self, folder: str, tree: Tree, allocations: AllocationCache) -> None:
        self._file = TreeCopyFile(folder)
        self._tree = tree
        self._allocations = allocations
        self._has_tried = False

    def save(self) -> None:
        if copy := self._tree.copy(self._allocations.current()):
            self._file.save(copy)

    def resume(
        self, name: str, uuid: str | None, ledgers: Mapping[str, TreeLedger], traits: Set[str]
    ) -> bool:
        """Take the copy, once, if it is still true and its root is the one that is now meant.

        `name` and `uuid` are those by which the root would otherwise be looked for.
        """
        if self._has_tried or self._tree.root:
            return False
        copy = self._file.read()
        root = next((each.uuid for each in copy.providers if each.parent_uuid is None), "")
        is_meant = root in ledgers and ledgers[root].found_for == name and uuid in (None, root)
        is_true = is_meant and self._tree.resume(copy, traits)
        self._has_tried = True
        if is_true:
            self._allocations.resume(copy)
        return is_true
