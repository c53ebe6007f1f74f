"""The agent's own allocation, which takes the free part of Nova's fenced mdev providers."""

from collections.abc import Callable, Collection, Mapping, Sequence

from node_agent.model.provider import Provider
from node_agent.policy.inventories import Amounts, free
from node_agent.policy.traits import UNHEALTHY
from node_agent.policy.tree import Reserve, Target
from node_agent.publish.placement.ledger import Ledger
from node_agent.publish.placement.tree import Tree


class OwnAllocation:
    """One consumer for the whole tree, so that one request closes all of a card's VFs.

    It never takes a provider over its capacity, so the guests there can always leave.
    """

    def __init__(self, tree: Tree, ledger: Ledger, in_use: Callable[[Provider], Amounts]) -> None:
        self.amounts: Mapping[str, Amounts] = {}
        """What it has by provider UUID, once `update` has run."""
        self._tree = tree
        self._ledger = ledger
        self._in_use = in_use

    def update(self, targets: Sequence[Target], release: Collection[str] = ()) -> None:
        """Allocate on the fenced providers, and drop the rest.

        What the ledger lacks is from a fence that a lost state held. It stays until its provider
        is in `release`, or it would be in Nova's way.
        """
        closing = {each.provider.uuid for each in targets if each.reserve is Reserve.BY_ALLOCATION}
        if not (closing or self._may_exist()):
            return
        consumer, noted = self._tree.own_consumer(), self._ledger.current.allocated
        harmless = {each.provider.uuid for each in targets if each.may_allocate}
        kept = harmless.intersection(consumer.amounts).difference(noted, release)
        self.amounts = consumer.amounts
        wanted = {uuid: amounts for uuid in closing | kept if (amounts := self._free(uuid))}
        self._note(noted | closing)
        self._tree.set_allocations(consumer, wanted)
        self.amounts = wanted
        self._note(closing)

    def drop(self) -> None:
        if self._may_exist():
            self._tree.set_allocations(self._tree.own_consumer(), {})
            self._note(set())

    def _may_exist(self) -> bool:
        marked = any(UNHEALTHY in each.traits for each in self._tree.providers.values())
        return marked or bool(self._ledger.current.allocated)

    def _free(self, uuid: str) -> Amounts:
        provider = self._tree.providers[uuid]
        left = free(provider.inventories, self._in_use(provider))
        return {name: min(n, provider.inventories[name].max_unit) for name, n in left.items()}

    def _note(self, uuids: set[str]) -> None:
        if uuids != self._ledger.current.allocated:
            with self._ledger.recording() as ledger:
                ledger.allocated = uuids
