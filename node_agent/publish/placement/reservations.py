"""Makes and undoes the agent's reservations, and never mistakes someone else's for its own.

Placement does not say who has reserved what. So the ledger notes a reservation before it is
sent, and drops the note whenever the write is known not to have happened.
"""

import logging
from collections.abc import Mapping, Sequence

from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.provider import Inventory, Provider
from node_agent.policy.nova.matching import ONE_TIME_USE
from node_agent.policy.tree import fully_reserved, has_room, released
from node_agent.publish.placement.ledger import Ledger
from node_agent.publish.placement.tree import Tree

LOG = logging.getLogger(__name__)

Inventories = Mapping[str, Inventory]


class Reservations:
    """The agent's reservations in one tree. To close a provider is to reserve all of it."""

    def __init__(self, tree: Tree, ledger: Ledger) -> None:
        self._tree = tree
        self._ledger = ledger

    def reconcile(self) -> None:
        """Drop from the ledger each reservation that Placement does not show to be the agent's."""
        ledger = self._ledger.current
        kept = {}
        for uuid, before in ledger.reserved_before.items():
            if provider := self._tree.providers.get(uuid):
                full = {name for name, v in provider.inventories.items() if v.reserved == v.total}
                if ledger.reopening.get(uuid, provider.generation) == provider.generation:
                    kept[uuid] = {name: n for name, n in before.items() if name in full}
                elif full & before.keys():
                    LOG.warning(
                        "%s has changed since the agent set out to release it, so its reservation "
                        "may be someone else's, and stays. `node-agent unfence --force` ends it.",
                        provider.name,
                    )
        kept = {uuid: before for uuid, before in kept.items() if before}
        if ledger.reopening or kept != ledger.reserved_before:
            with self._ledger.recording() as recorded:
                recorded.reserved_before, recorded.reopening = kept, {}

    def without_own(self, provider: Provider) -> dict[str, Inventory]:
        """Return the provider's inventories with the agent's own reservation undone."""
        before = self._ledger.current.reserved_before.get(provider.uuid, {})
        return released(provider.inventories, before)

    def awaits_cleaning(self, provider: Provider) -> bool:
        """Whether the agent's reservation may hide Nova's on a used one-time-use device."""
        is_closed = provider.uuid in self._ledger.current.reserved_before
        return is_closed and ONE_TIME_USE in provider.traits

    def close(self, providers: Sequence[Provider]) -> None:
        self._close([(each, self.without_own(each)) for each in providers])

    def set_closed(self, provider: Provider, wanted: Inventories) -> None:
        """Set the inventories, fully reserved. `wanted` is what they would be when open."""
        self._close([(provider, wanted)])

    def set_open(self, provider: Provider, wanted: Inventories) -> None:
        uuid = provider.uuid
        if uuid not in self._ledger.current.reserved_before:
            self._tree.set_inventories(provider, wanted)
            return
        with self._ledger.recording() as ledger:
            ledger.reopening[uuid] = provider.generation
        try:
            self._tree.set_inventories(provider, wanted)
        except AgentError as error:
            if not isinstance(error, Unreachable):
                with self._ledger.recording() as ledger:
                    ledger.reopening.pop(uuid, None)
            raise
        with self._ledger.recording() as ledger:
            ledger.reserved_before.pop(uuid, None)
            ledger.reopening.pop(uuid, None)

    def _close(self, changes: Sequence[tuple[Provider, Inventories]]) -> None:
        """Close the providers. One write to the ledger covers them all, such as a card's VFs."""
        pending = [
            (each, wanted) for each, wanted in changes if fully_reserved(wanted) != each.inventories
        ]
        if not pending:
            return
        earlier = self._ledger.current.reserved_before
        with self._ledger.recording() as ledger:
            for provider, wanted in pending:
                before = {name: v.reserved for name, v in wanted.items() if has_room({name: v})}
                ledger.reserved_before[provider.uuid] = before
        for index, (provider, wanted) in enumerate(pending):
            try:
                self._tree.set_inventories(provider, fully_reserved(wanted))
            except AgentError as error:
                unsent = pending[index:]
                if isinstance(error, Unreachable):  # Without an answer, this one may have arrived.
                    unsent = unsent[1:]
                with self._ledger.recording() as ledger:
                    for each, _ in unsent:
                        ledger.reserved_before[each.uuid] = earlier.get(each.uuid, {})
                raise
