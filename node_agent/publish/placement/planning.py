"""Works out a pass's targets from the snapshot, the stored history and the tree as last read."""

import time
from collections.abc import Callable, Collection, Mapping

from node_agent.model.history import History
from node_agent.model.nova import Release
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.model.snapshot import Snapshot
from node_agent.model.use import Use
from node_agent.policy import providers, reuse
from node_agent.policy.inventories import moves_over_capacity
from node_agent.policy.nova.matching import ONE_TIME_USE
from node_agent.policy.tree import Target, cleaned_between_tenants, for_one_time_use, targets
from node_agent.publish.placement.tree import Tree
from node_agent.state.store import Store


class Planner:
    """Plans for the Placement publisher. The target of an unread provider must not be used."""

    def __init__(
        self, tree: Tree, store: Store, builds: bool, release: Callable[[], Release | None]
    ) -> None:
        self._tree = tree
        self._store = store
        self._builds = builds
        self._release = release

    def history_for(self, snapshot: Snapshot, root: Provider) -> History:
        """Return the stored history, which knows of each provider that is about to be made anew."""
        history = self._store.read().history
        if not (self._builds and history.uses):
            return history
        planned = targets(snapshot, root, self._tree.children, self._builds)
        absent = {target.provider.uuid for target in planned} - self._tree.providers.keys()
        now = time.time()
        if reuse.without_provider(history, absent, now) == history:
            return history
        with self._store.update(urgent=True) as state:
            state.history = reuse.without_provider(state.history, absent, now)
        return state.history

    def providers_of(
        self, snapshot: Snapshot, root: Provider, cards: Collection[PciAddress]
    ) -> set[str]:
        def is_of_one(provider: Provider) -> bool:
            device = providers.device_of(root.name, provider.name)
            card = snapshot.card_of(device.function) if device else None
            return card is not None and card.address in cards

        return {uuid for uuid, child in self._tree.children.items() if is_of_one(child)}

    def plan(
        self,
        snapshot: Snapshot,
        root: Provider,
        history: History,
        allocated: Collection[str],
        being_built: Collection[str],
    ) -> list[Target]:
        """Return the targets, apart from those of the providers that Nova is still writing."""

        def is_left_to_nova(target: Target) -> bool:
            # A fence waits only until its own provider is whole.
            provider = target.provider
            is_whole = provider.inventories and provider.traits
            return provider.uuid in being_built and not (target.is_closed and is_whole)

        found = targets(
            snapshot,
            root,
            self._tree.children,
            self._builds,
            history.fenced,
            history.vacated,
            allocated,
            history.being_reshaped,
        )
        found = [target for target in found if not is_left_to_nova(target)]
        return self._with_uses(found, root, history.uses, snapshot)

    def _with_uses(
        self,
        planned: list[Target],
        root: Provider,
        uses: Mapping[PciAddress, Use],
        snapshot: Snapshot,
    ) -> list[Target]:
        # Without Nova, nobody moves an allocation, so a reservation traps no guest.
        can_reserve = self._builds or moves_over_capacity(self._release())
        cleaned = cleaned_between_tenants(snapshot, uses)
        has_trait = self._builds and bool(cleaned) and self._tree.has_standard_trait(ONE_TIME_USE)

        def adjusted(target: Target) -> Target:
            device = providers.device_of(root.name, target.provider.name)
            if device and not device.is_mdev_parent and device.function in cleaned:
                return for_one_time_use(target, uses[device.function], can_reserve, has_trait)
            return target

        return list(map(adjusted, planned))
