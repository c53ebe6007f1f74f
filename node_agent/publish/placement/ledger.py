"""The stored record of the agent's own changes to one provider tree."""

import contextlib
from collections.abc import Iterator

from node_agent.model.provider import Provider, TreeLedger
from node_agent.state.store import Store


class Ledger:
    """Reads and updates one tree's TreeLedger. `current` is a copy of what is stored."""

    def __init__(self, store: Store, root: Provider) -> None:
        self._store = store
        self._root = root
        self.current = store.read().trees.get(root.uuid) or TreeLedger(root.name)

    @contextlib.contextmanager
    def recording(self, urgent: bool = True) -> Iterator[TreeLedger]:
        """Change the ledger. A full disk stops the change only if it is not `urgent`."""
        with self._store.update(urgent) as state:
            ledger = state.trees.setdefault(self._root.uuid, TreeLedger(self._root.name))
            yield ledger
        self.current = ledger.duplicate()
