"""Makes and undoes the agent's reservations, and never mistakes someone else's for its own.

Placement does not say who has reserved what. So the ledger notes a reservation before it is
sent, and drops the note whenever the write is known not to have happened.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.provider import Inventory, Provider
from node_agent.policy.inventories import Amounts, Inventories, closed, own_reservations, released
from node_agent.policy.nova.matching import ONE_TIME_USE
from node_agent.publish.placement.ledger import Ledger
from node_agent.publish.placement.tree import Tree

LOG = logging.getLogger(__name__)


class Reservations:
    """The agent's reservations in one tree, during one pass.

    To close a provider is to reserve what is not in use or, with `whole`, all of it.
    """

    def __init__(self, tree: Tree, ledger: Ledger, whole: bool) -> None:
        self.used: dict[str, Amounts] = {}
        """What guests have of each provider for which that was read."""
        self._tree = tree
        self._ledger = ledger
        self._whole = whole
        self._wholly: set[str] = set()

    def reserve_wholly(self, uuids: Iterable[str]) -> None:
        """Have these providers closed as with `whole`, during this pass."""
        self._wholly = set(uuids)

    def reconcile(self) -> None:
        """Drop from the ledger each reservation that Placement does not show to be the agent's."""
        ledger = self._ledger.current
        kept, levels = {}, {}
        for provider in filter(None, map(self._tree.providers.get, ledger.reserved_before)):
            uuid, own = provider.uuid, own_reservations(provider, ledger)
            if own and ledger.reopening.get(uuid, provider.generation) == provider.generation:
                kept[uuid] = own
                levels[uuid] = {name: {provider.inventories[name].reserved} for name in own}
            elif own:
                LOG.warning(
                    "%s has changed since the agent set out to release it, so its reservation "
                    "may be someone else's, and stays. `node-agent unfence --force` ends it.",
                    provider.name,
                )
        if ledger.reopening or (kept, levels) != (ledger.reserved_before, ledger.reserved_to):
            with self._ledger.recording() as recorded:
                recorded.reserved_before, recorded.reserved_to = kept, levels
                recorded.reopening = {}

    def without_own(self, provider: Provider) -> dict[str, Inventory]:
        """Return the provider's inventories with the agent's own reservation undone."""
        return released(provider, self._ledger.current)

    def in_use(self, provider: Provider) -> Amounts:
        if provider.uuid not in self.used:
            each_guests = map(Counter, self._tree.allocations(provider).values())
            self.used[provider.uuid] = sum(each_guests, Counter[str]())
        return self.used[provider.uuid]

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
        pending = []
        for provider, wanted in changes:
            # Nova reserves all of a one-time-use device that is in use, and needs 2025.2 for it.
            whole = self._whole or provider.uuid in self._wholly or ONE_TIME_USE in provider.traits
            target = closed(wanted, {} if whole else self.in_use(provider))
            if target == wanted:  # Guests and others' reservations leave nothing to reserve.
                self.set_open(provider, wanted)
            elif target != provider.inventories:
                pending.append((provider, wanted, target))
        if not pending:
            return
        earlier = self._ledger.current.duplicate()
        with self._ledger.recording() as ledger:
            for provider, wanted, target in pending:
                names = [name for name in wanted if wanted[name] != target[name]]
                levels = {name: {target[name].reserved} for name in names}
                for name in own_reservations(provider, earlier).keys() & names:
                    levels[name].add(provider.inventories[name].reserved)
                ledger.reserved_to[provider.uuid] = levels
                ledger.reserved_before[provider.uuid] = {n: wanted[n].reserved for n in names}
        closing = [replace(provider, inventories=target) for provider, _, target in pending]
        if errors := self._tree.set_all_inventories(closing):
            with self._ledger.recording() as ledger:
                # A write without an answer may have arrived.
                for uuid in (
                    u for u, error in errors.items() if not isinstance(error, Unreachable)
                ):
                    ledger.reserved_before[uuid] = earlier.reserved_before.get(uuid, {})
                    ledger.reserved_to[uuid] = earlier.reserved_to.get(uuid, {})
            raise next(iter(errors.values()))
