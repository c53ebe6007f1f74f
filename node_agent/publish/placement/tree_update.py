"""Brings a provider tree to its targets, recording each change in the ledger first."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from node_agent import threads
from node_agent.model.errors import AgentError, Stale, Unreachable
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Inventory, Provider, TreeLedger
from node_agent.model.snapshot import VGPU, Offer
from node_agent.model.text import listed
from node_agent.policy import providers, traits
from node_agent.policy.inventories import inventory_of
from node_agent.policy.tree import Reserve, Target
from node_agent.publish.placement.ledger import Ledger
from node_agent.publish.placement.own_allocation import OwnAllocation
from node_agent.publish.placement.reservations import Reservations
from node_agent.publish.placement.tree import Tree
from node_agent.state.store import Store


class TreeUpdate:
    """One pass over a provider tree. `notes` collects what could not be done, and why."""

    def __init__(self, tree: Tree, store: Store, root: Provider, reserves_whole: bool) -> None:
        self.notes: list[str] = []
        self._tree = tree
        self._store = store
        self._root = root
        self.ledger = Ledger(store, root)
        self.reservations = Reservations(tree, self.ledger, reserves_whole)
        self.allocation = OwnAllocation(tree, self.ledger, self.reservations)

    def fence_first(self, targets: Sequence[Target]) -> None:
        """Close these providers, unless they are on record as closed, and look at no other.

        So the rest of the tree may be unread. `fence` must follow, once it has been read.
        """
        ledger = self.ledger.current
        left = ledger.allocated.union(ledger.reserved_before, self._tree.unread)
        new = [each for each in targets if each.provider.uuid not in left]
        try:
            self._reserve(new)
            self.allocation.add(new)
        except (Stale, Unreachable):
            raise
        except AgentError:
            pass  # The other fences must still be kept up. `fence` tries again, and reports it.

    def fence(self, targets: Sequence[Target], release: Collection[PciAddress]) -> None:
        """Close the fenced providers. Call this before `apply`, on a tree that has just been read.

        Whatever keeps a GPU in `release` out of scheduling is removed, whoever put it there.
        """
        self.reservations.reconcile()
        self._reserve(targets)
        freed = [
            each
            for each in targets
            if each.reserve is Reserve.RELEASE or (each.gpu in release and not each.is_closed)
        ]
        try:
            self.allocation.update(targets, [each.provider.uuid for each in freed])
        except (Stale, Unreachable):
            raise
        except AgentError as error:  # The trait must still go out.
            self.notes.append(f"The agent's own allocation was refused. {error}".rstrip("."))
        for provider in self._present(freed):
            provider = self._tree.set_traits(provider, provider.traits - {traits.UNHEALTHY})
            free = {name: replace(v, reserved=0) for name, v in provider.inventories.items()}
            self.reservations.set_open(provider, free)

    def _reserve(self, targets: Sequence[Target]) -> None:
        self.reservations.reserve_wholly(each.provider.uuid for each in targets if each.whole)
        self.reservations.close(self._present(t for t in targets if t.reserve is Reserve.ALL))

    def _present(self, targets: Iterable[Target]) -> list[Provider]:
        found = (self._tree.providers.get(each.provider.uuid) for each in targets)
        return [provider for provider in found if provider]

    def begin(self, targets: Sequence[Target], may_create: bool) -> None:
        """Record the additions, and meanwhile create a new card's provider.

        An empty provider offers nothing and needs no record, since its UUID shows whose it is.
        """
        known = self._tree.providers
        cards_with_provider = {each.gpu for each in targets if each.provider.uuid in known}
        new = [each for each in targets if each.offer and each.gpu not in cards_with_provider]
        is_any_leaving = any(each.retire for each in targets)
        if not (new and may_create and self._root.uuid in known) or is_any_leaving:
            self._record(targets)
            return
        _, recorded = threads.start(lambda: self._record(targets), "ledger")
        try:
            self._tree.create(new[0].provider)
        finally:
            recorded.result()

    def _record(self, targets: Sequence[Target]) -> None:
        """Record all additions in the ledger in one write, before any of them is sent."""
        additions = {
            each.provider.uuid: missing
            for each in targets
            if (missing := each.traits - each.provider.traits - self._own_traits(each.provider))
        }
        classes = {
            each.provider.uuid: each.offer.resource_class
            for each in targets
            if each.offer and each.offer.resource_class not in self._own_classes(each.provider)
        }
        if additions or classes:
            is_fence = not classes and all(n == {traits.UNHEALTHY} for n in additions.values())
            with self.ledger.recording(urgent=is_fence) as ledger:
                for uuid, name in classes.items():
                    ledger.classes.setdefault(uuid, set()).add(name)
                for uuid, names in additions.items():
                    ledger.traits.setdefault(uuid, set()).update(names)

    def apply(self, targets: Sequence[Target], may_create: bool) -> None:
        if self._root.uuid not in self._tree.providers:
            self._tree.create(self._root)
        # Retire providers first, so that a card is never offered in two ways at once.
        leaving = [each for each in targets if each.retire and not self._retire(each.provider)]
        staying = [each for each in targets if not each.retire]
        blockers = leaving + [each for each in staying if each.offer is None]
        for target in leaving + staying:
            before = self._tree.providers.get(target.provider.uuid)
            if target.offer and (blocker := self._blocker(target, blockers)):
                self.notes.append(f"{target.gpu} is not offered while {blocker} represents it")
            elif target.provider.uuid in self._tree.providers:
                self._update(target)
            elif may_create:
                self._tree.create(target.provider)
                self._update(target)
            has_written = self._tree.providers.get(target.provider.uuid) is not before
            if has_written:
                self._tree.yield_to_new_fence()
        self._forget_undone(targets)

    def undo(self, delete_providers: bool, lift_fences: bool) -> None:
        if delete_providers and providers.is_novas(self._root):
            # Deleting a provider that Nova has cached stops its builds for minutes.
            self.notes.append(f"Nova owns the tree of {self._root.name}, so no provider is deleted")
            delete_providers = False
        self.reservations.reconcile()
        if lift_fences:
            self.allocation.drop()
        kept = set() if lift_fences else {traits.UNHEALTHY}
        for provider in sorted(self._tree.providers.values(), key=lambda p: p.parent_uuid is None):
            if providers.is_own(provider) and delete_providers:
                # The record of use outlasts the provider, so a dirty card is not laundered.
                if not self._is_needed(provider, keep_if_dirty=not lift_fences):
                    self._tree.delete(provider)
                    continue
                self.notes.append(f"{provider.name} is in use or reserved, and stays")
            own = self._own_traits(provider) - kept
            provider = self._tree.set_traits(provider, provider.traits - own)
            if lift_fences and self._reopen(provider, self.reservations.without_own(provider)):
                self.notes.append(
                    f"{provider.name} is on offer again, though its GPU was not usable"
                )
        self._forget_withdrawn(kept, lift_fences)

    def remove_stale(self, uuids: Collection[str], delete: bool) -> None:
        """Empty or delete those of Nova's providers that no guest has an allocation on."""
        tree = self._tree
        stale = [p for p in tree.children.values() if p.uuid in uuids and not tree.in_use(p)]
        if not stale:
            return
        self.reservations.reconcile()
        self.reservations.close(stale)
        self.allocation.drop_on([provider.uuid for provider in stale])
        for provider in stale:
            if delete:
                tree.delete(tree.providers[provider.uuid])
            else:
                tree.set_inventories(tree.providers[provider.uuid], {})
        self.reservations.reconcile()

    def _forget_withdrawn(self, kept_traits: set[str], lift_fences: bool) -> None:
        left = self._tree.providers
        with self.ledger.recording(urgent=False) as ledger:
            ledger.traits = {u: own & kept_traits for u, own in ledger.traits.items() if u in left}
            reserved = {} if lift_fences else ledger.reserved_before
            ledger.reserved_before = {uuid: n for uuid, n in reserved.items() if uuid in left}
            ledger.allocated &= left.keys()
            ledger.reopening = {}
        ledger = self.ledger.current
        if closed := sorted(
            left[uuid].name for uuid in {*ledger.reserved_before, *ledger.allocated}
        ):
            self.notes.append(
                f"These providers stay out of scheduling: {listed(closed)}. "
                "`node-agent withdraw --force` releases them"
            )
        # Keep the record while the agent's providers exist, so that no second tree is built.
        elif not (ledger.traits or any(map(providers.is_own, self._tree.children.values()))):
            with self._store.update() as state:
                state.trees.pop(self._root.uuid, None)

    def _is_needed(self, provider: Provider, keep_if_dirty: bool = True) -> bool:
        """Whether deleting it would drop an allocation, a child or someone else's reservation."""
        reserved = any(each.reserved for each in self.reservations.without_own(provider).values())
        reserved |= keep_if_dirty and self.reservations.awaits_cleaning(provider)
        return reserved or self._tree.in_use(provider)

    def _blocker(self, target: Target, blockers: Sequence[Target]) -> str | None:
        """Return the name of another provider through which the same card could be allocated."""
        if target.provider.uuid in self._tree.providers:
            return None
        for other in blockers:
            sibling = (
                providers.is_own(other.provider) and self._is_mdev(other) and self._is_mdev(target)
            )
            if other.gpu == target.gpu and other.provider.inventories and not sibling:
                return other.provider.name
        return None

    def _is_mdev(self, target: Target) -> bool:
        device = providers.device_of(self._root.name, target.provider.name)
        return bool(device and device.is_mdev_parent)

    def _retire(self, provider: Provider) -> bool:
        """Delete a provider and return True. If it is still needed, close it and return False."""
        provider = self._tree.providers[provider.uuid]
        if not self._is_needed(provider):
            self._tree.delete(provider)
            return True
        self._close(provider)
        return False

    def _close(self, provider: Provider) -> None:
        self.reservations.close([provider])
        self.notes.append(f"{provider.name} is closed, and stays while it is in use or reserved")

    def _update(self, target: Target) -> None:
        provider = self._tree.providers[target.provider.uuid]
        # Set traits before inventory, so that a provider is never schedulable without them.
        wanted = traits.merge(provider.traits, target.traits, self._own_traits(provider))
        provider = self._tree.set_traits(provider, wanted)
        if target.offer:
            self._set_offer(provider, target.offer, fenced=target.reserve is Reserve.ALL)
        elif target.reserve is Reserve.NOTHING:
            self._reopen(provider, self.reservations.without_own(provider))

    def _set_offer(self, provider: Provider, offer: Offer, fenced: bool) -> None:
        name = offer.resource_class
        inventories = self.reservations.without_own(provider)
        own = self._own_classes(provider)
        outdated = [n for n in inventories if n != name and (n in own or _is_default(n))]
        if outdated and self._tree.in_use(provider):
            self._close(provider)  # The slot's model or nova.conf's resource class has changed.
            return
        replaced = (inventories[each] for each in (name, *outdated) if each in inventories)
        reserved = max((each.reserved for each in replaced), default=0)
        inventories = {n: each for n, each in inventories.items() if n not in outdated}
        inventories[name] = inventory_of(offer.total, reserved)
        if fenced:
            self.reservations.set_closed(provider, inventories)
        else:
            self._reopen(provider, inventories)

    def _reopen(self, provider: Provider, inventories: Mapping[str, Inventory]) -> bool:
        """Undo the agent's reservation, and return whether that changed anything."""
        if self.reservations.awaits_cleaning(provider):
            self.notes.append(
                f"{provider.name} stays reserved, since it is for one-time use and may await "
                "cleaning; `node-agent unfence --force` releases it"
            )
            return False
        self.reservations.set_open(provider, inventories)
        return inventories != provider.inventories

    def _forget_undone(self, targets: Sequence[Target]) -> None:
        """Prune the ledger, so that a trait that someone adds later is not taken as the agent's."""
        still = {uuid: set(each.traits) for uuid, each in self._tree.providers.items()}
        for target in targets:
            if not target.retire:
                still.setdefault(target.provider.uuid, set()).update(target.traits)

        def prune(ledger: TreeLedger) -> TreeLedger:
            kept = {uuid: own & still.get(uuid, set()) for uuid, own in ledger.traits.items()}
            ledger.traits = {uuid: own for uuid, own in kept.items() if own}
            for uuid in ledger.reserved_before.keys() - still.keys():
                del ledger.reserved_before[uuid]
            ledger.classes = {uuid: own for uuid, own in ledger.classes.items() if uuid in still}
            return ledger

        if prune(self.ledger.current.duplicate()) != self.ledger.current:
            with self.ledger.recording() as ledger:
                prune(ledger)

    def _own_traits(self, provider: Provider) -> set[str]:
        return self.ledger.current.traits.get(provider.uuid, set())

    def _own_classes(self, provider: Provider) -> set[str]:
        return self.ledger.current.classes.get(provider.uuid, set())


def _is_default(name: str) -> bool:
    """Whether this is a default class, which counts as the agent's even if the state is lost."""
    return name == VGPU or name.startswith("CUSTOM_PCI_")
