"""Makes and undoes the agent's reservations, and never takes another's for its own.

Placement does not say who has reserved what. So the ledger notes a reservation before it is
sent, and drops the note whenever the write is known not to have happened.
"""

import logging
from collections.abc import Mapping, Sequence

from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.provider import Inventory, Provider
from node_agent.policy.nova.matching import ONE_TIME_USE
from node_agent.policy.tree import closed, has_room, reopened
from node_agent.publish.placement.ledger import Ledger
from node_agent.publish.placement.tree import Tree

LOG = logging.getLogger(__name__)

Stock = Mapping[str, Inventory]


class Reservations:
    def __init__(self, tree: Tree, ledger: Ledger) -> None:
        self._tree = tree
        self._ledger = ledger

    def settle(self) -> None:
        """Give up the claim to whatever the server no longer shows to be the agent's."""
        ledger = self._ledger.now
        standing = {}
        for uuid, before in ledger.reserved_before.items():
            if provider := self._tree.providers.get(uuid):
                full = {name for name, v in provider.inventories.items() if v.reserved == v.total}
                if ledger.reopening.get(uuid, provider.generation) == provider.generation:
                    standing[uuid] = {name: n for name, n in before.items() if name in full}
                elif full & before.keys():
                    LOG.warning(
                        "%s has changed since the agent set out to release it, so its reservation "
                        "may be someone else's, and stays. `node-agent unfence --force` ends it.",
                        provider.name,
                    )
        standing = {uuid: before for uuid, before in standing.items() if before}
        if ledger.reopening or standing != ledger.reserved_before:
            with self._ledger.recording() as recorded:
                recorded.reserved_before, recorded.reopening = standing, {}

    def without_own(self, provider: Provider) -> dict[str, Inventory]:
        before = self._ledger.now.reserved_before.get(provider.uuid, {})
        return reopened(provider.inventories, before)

    def awaits_cleaning(self, provider: Provider) -> bool:
        """Nova reserves such a device for cleaning when it is used, which a fence would hide."""
        return ONE_TIME_USE in provider.traits and provider.uuid in self._ledger.now.reserved_before

    def close(self, providers: Sequence[Provider]) -> None:
        self._close([(each, self.without_own(each)) for each in providers])

    def set_closed(self, provider: Provider, stock: Stock) -> None:
        """`stock` is what it would have if it were open."""
        self._close([(provider, stock)])

    def set_open(self, provider: Provider, stock: Stock) -> None:
        uuid = provider.uuid
        if uuid not in self._ledger.now.reserved_before:
            self._tree.set_inventories(provider, stock)
            return
        with self._ledger.recording() as ledger:
            ledger.reopening[uuid] = provider.generation
        try:
            self._tree.set_inventories(provider, stock)
        except AgentError as error:
            if not isinstance(error, Unreachable):
                with self._ledger.recording() as ledger:
                    ledger.reopening.pop(uuid, None)
            raise
        with self._ledger.recording() as ledger:
            ledger.reserved_before.pop(uuid, None)
            ledger.reopening.pop(uuid, None)

    def _close(self, wanted: Sequence[tuple[Provider, Stock]]) -> None:
        """One write to disk serves all the VFs of a card."""
        pending = [(each, stock) for each, stock in wanted if closed(stock) != each.inventories]
        if not pending:
            return
        earlier = self._ledger.now.reserved_before
        with self._ledger.recording() as ledger:
            for provider, stock in pending:
                before = {name: v.reserved for name, v in stock.items() if has_room({name: v})}
                ledger.reserved_before[provider.uuid] = before
        for index, (provider, stock) in enumerate(pending):
            try:
                self._tree.set_inventories(provider, closed(stock))
            except AgentError as error:
                # Without an answer, this one may have gone through. The rest were never sent.
                unsent = pending[index + isinstance(error, Unreachable) :]
                with self._ledger.recording() as ledger:
                    for each, _ in unsent:
                        ledger.reserved_before[each.uuid] = earlier.get(each.uuid, {})
                raise
