"""The agent's own allocation, which takes the free part of Nova's fenced mdev providers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from node_agent.model.errors import BadInput
from node_agent.model.provider import Provider
from node_agent.policy.inventories import Amounts, free
from node_agent.policy.traits import UNHEALTHY
from node_agent.policy.tree import Reserve, Target
from node_agent.publish.placement.ledger import Ledger
from node_agent.publish.placement.reservations import Reservations
from node_agent.publish.placement.tree import Tree


class OwnAllocation:
    """One consumer for the whole tree, so that one request closes all of a card's VFs.

    It never takes a provider over its capacity, so the guests there can always leave.
    """

    def __init__(self, tree: Tree, ledger: Ledger, reservations: Reservations) -> None:
        self.amounts: Mapping[str, Amounts] = {}
        """What it has by provider UUID, once `update` has run."""
        self._tree = tree
        self._ledger = ledger
        self._reservations = reservations

    def add(self, targets: Sequence[Target]) -> None:
        """Allocate on those of these providers that are fenced, and keep the rest as it is."""
        closing = {each.provider.uuid for each in targets if each.reserve is Reserve.BY_ALLOCATION}
        if not closing:
            return
        consumer = self._tree.own_consumer()
        present = (self._tree.providers[uuid] for uuid in sorted(closing))
        added = {each.uuid: amounts for each in present if (amounts := self._free(each))}
        self._note(self._ledger.current.allocated | closing)
        self._tree.set_allocations(consumer, {**consumer.amounts, **added})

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
        opened = [self._without_own_reservation(uuid) for uuid in sorted(closing | kept)]
        wanted = {each.uuid: amounts for each in opened if (amounts := self._free(each))}
        self._note(noted | closing)
        # An allocation needs room. Making it in the same step leaves none for a build to take.
        reopened = [each for each in opened if each != self._tree.providers[each.uuid]]
        try:
            self._tree.set_allocations(consumer, wanted, reopened)
        except BadInput:  # By default only the service role may reshape, and not admin.
            for each in reopened:
                self._reservations.set_open(self._tree.providers[each.uuid], each.inventories)
            self._tree.set_allocations(consumer, wanted)
        self._reservations.reconcile()
        self.amounts = wanted
        self._note(closing)

    def drop(self) -> None:
        if self._may_exist():
            self._tree.set_allocations(self._tree.own_consumer(), {})
            self._note(set())

    def drop_on(self, uuids: Collection[str]) -> None:
        consumer = self._tree.own_consumer()
        kept = {uuid: amounts for uuid, amounts in consumer.amounts.items() if uuid not in uuids}
        self._tree.set_allocations(consumer, kept)
        self._note(self._ledger.current.allocated.difference(uuids))

    def _may_exist(self) -> bool:
        marked = any(UNHEALTHY in each.traits for each in self._tree.providers.values())
        return marked or bool(self._ledger.current.allocated)

    def _without_own_reservation(self, uuid: str) -> Provider:
        provider = self._tree.providers[uuid]
        return replace(provider, inventories=self._reservations.without_own(provider))

    def _free(self, provider: Provider) -> Amounts:
        left = free(provider.inventories, self._reservations.in_use(provider))
        return {name: min(n, provider.inventories[name].max_unit) for name, n in left.items()}

    def _note(self, uuids: set[str]) -> None:
        if uuids != self._ledger.current.allocated:
            with self._ledger.recording() as ledger:
                ledger.allocated = uuids
