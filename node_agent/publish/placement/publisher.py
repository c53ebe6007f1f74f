"""Publishes the snapshot to this host's provider tree, whether Nova or the agent owns it."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from dataclasses import replace

from node_agent.clients.failures import retry_when_stale
from node_agent.clients.placement import PlacementClient
from node_agent.conf.settings import Settings
from node_agent.model.errors import AgentError, BadInput, Refused, Unreachable
from node_agent.model.health import AWAITS_NOVA, Effects
from node_agent.model.lifecycle import Decommission
from node_agent.model.nova import Release
from node_agent.model.outcome import Report, Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, ProviderTree, TreeLedger
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import providers, traits
from node_agent.policy.health.effects import effects
from node_agent.policy.inventories import moves_over_capacity
from node_agent.policy.tree import Target, targets
from node_agent.publish.placement.audit import TreeAudit
from node_agent.publish.placement.nova_start import NovaStart
from node_agent.publish.placement.planning import Planner
from node_agent.publish.placement.read_ahead import ReadAhead
from node_agent.publish.placement.reader import AllocationCache
from node_agent.publish.placement.removal import Removal
from node_agent.publish.placement.resumption import Resumption
from node_agent.publish.placement.root import RootFinder
from node_agent.publish.placement.tree import SYSTEM, Interrupted, Tree
from node_agent.publish.placement.tree_update import TreeUpdate
from node_agent.publish.publisher import DECOMMISSIONED, HypervisorFacts, ObservedState
from node_agent.state import locks
from node_agent.state.store import Store

_HYPERVISOR_WAIT_SECONDS = 2.0


class PlacementPublisher:
    """The Publisher of traits, reservations and, with owner = agent, the providers themselves."""

    name = SYSTEM

    def __init__(
        self,
        settings: Settings,
        release: Callable[[], Release | None],
        client: PlacementClient,
        store: Store,
        observed: ObservedState,
        report: Report,
        dry_run: bool,
        is_service: bool,
    ) -> None:
        """`release` returns the cloud's release, which can change while the service runs."""
        self._release = release
        self._tree = Tree(client, report, dry_run, self._has_new_fence)
        self._planner = Planner(self._tree, store, settings.placement.builds_tree, release)
        self._finder = RootFinder(client, settings.root_provider)
        allocations = AllocationCache(self._tree)
        # nova-compute may be starting or building at that moment. A command cannot wait to see.
        self._waits_for_nova = is_service and not settings.placement.builds_tree
        self._tree_audit = TreeAudit(
            allocations, observed, settings.placement.builds_tree, self._waits_for_nova
        )
        self._nova_start = NovaStart()
        self._being_built: frozenset[str] = frozenset()
        self._just_read = False
        self._is_audit_due = False
        self._fenced_in_pass: Set[PciAddress] | None = None
        """The fences that the running pass knows of, from when it may be interrupted."""
        self._dry_run = dry_run
        self._builds = settings.placement.builds_tree
        self._root_uuid = settings.placement.root_uuid
        self._store = store
        self._observed = observed
        self._last_ledger: TreeLedger | None = None
        self._read_ahead = ReadAhead(self._tree, store)
        self._removal = Removal(self._tree, self._finder, store, self._new_update)
        self._fresh = False
        self._last_fenced: Collection[PciAddress] | None = None
        self._found_with: str | None = None
        self._resumption: Resumption | None = None
        if is_service and not dry_run:
            self._resumption = Resumption(settings.state_path, self._tree, allocations)

    def refresh(self) -> None:
        """Mark the tree stale. `publish` reads it, since finding the root can need the snapshot."""
        self._fresh = False

    def publish(self, snapshot: Snapshot, release: Collection[PciAddress] = ()) -> Verdict:
        """Sync the tree, and end every reservation on the GPUs in `release`, whoever made it.

        A GPU that is still fenced is not released.
        """
        # At start-up, wait briefly for the Hypervisor, whose root UUID wins over a name match.
        self._observed.hypervisor.tried.wait(_HYPERVISOR_WAIT_SECONDS)
        self._observed.hypervisor.tried.set()
        verdict = None
        with self._recording_failure():
            while verdict is None:
                verdict = self._publish_and_audit(snapshot, release)
        if self._resumption:
            self._resumption.save()
        self._last_fenced = snapshot.health.fenced
        self._observed.placement.set(verdict)
        return verdict

    def read_ahead(self, snapshot: Snapshot, cards: Collection[PciAddress]) -> None:
        """Read what the fence of these cards needs, before it is published. Nothing is written."""
        if self._fresh and (root := self._tree.root):
            self._read_ahead.read(root.uuid, self._planner.providers_of(snapshot, root, cards))
            self._fresh = self._tree.root is not None

    def probe(self) -> None:
        """Make one small request, whose time shows whether Placement has a queue."""
        with self._recording_failure():
            self._finder.by_exact_name(self._finder.name)

    def recheck_in(self) -> float | None:
        """Return how soon to read the tree again, while Nova has yet to report something."""
        return self._nova_start.pause(time.monotonic())

    def withdraw(self, delete_providers: bool = False, lift_fences: bool = False) -> list[str]:
        self._fresh = False
        notes = self._removal.withdraw(delete_providers, lift_fences)
        self._set_effects(Effects({} if lift_fences else self._store.read().effects))
        return notes

    def remove_stale(self, root_uuid: str, uuids: Collection[str], delete: bool) -> None:
        self._fresh = False
        self._removal.remove_stale(root_uuid, uuids, delete)

    def close(self) -> None:
        pass

    def _publish_and_audit(
        self, snapshot: Snapshot, release: Collection[PciAddress]
    ) -> Verdict | None:
        """Return None if a new fence has cut it short."""
        attempt = functools.partial(self._publish, snapshot, release)
        try:
            with self._store.exclusively(locks.PLACEMENT):
                verdict = retry_when_stale(attempt, self._invalidate)
            self._audit(snapshot)
        except Interrupted:
            return None
        finally:
            self._just_read = False
            self._fenced_in_pass = None
        return verdict

    def _has_new_fence(self) -> bool:
        known = self._fenced_in_pass
        return known is not None and not self._store.read().history.fenced <= known

    def _publish(self, snapshot: Snapshot, release: Collection[PciAddress]) -> Verdict:
        self._fenced_in_pass = None
        stage = self._store.read().lifecycle.decommission
        if stage is Decommission.DONE:
            self._fresh = self._is_audit_due = False
            self._observed.tree_findings.set(())
            self._nova_start.note_missing((), time.monotonic())
            return DECOMMISSIONED
        facts = self._observed.hypervisor.value or HypervisorFacts()
        if not self._fresh or facts.provider_uuid != self._found_with:
            self._read(snapshot, facts.provider_uuid)
        root = self._tree.root
        if stage is Decommission.STARTED:
            return self._only_fence(snapshot, root, release)
        if self._builds and root and providers.is_novas(root):
            raise Refused(
                "RootOwnedByNova",
                f"The root provider {root.name} has VCPU or PCPU inventory, so nova-compute "
                "owns it, and a second inventory would book its GPUs twice",
                "Set [placement] owner = nova.",
            )
        if root is None and self._builds and not facts.terminating:
            name = self._finder.name
            root = Provider(self._root_uuid or providers.own_uuid(name), name)
        if root is None:
            self._note_new_providers()
            self._judge_without_root(snapshot, snapshot.health.fenced)
            with self._with_trait_names(snapshot):
                return self._waiting()
        if self._builds and self._just_read:
            self._finder.refuse_second_tree(root, self._store.read().trees)
        self._finder.remember(root, self._store)
        may_create = self._builds and not facts.terminating
        update = self._make_pass(snapshot, root, may_create, release)
        if self._builds and (obstacle := snapshot.host.nova.obstacle):
            cause = f"Offers stay unchanged until nova.conf is usable. {obstacle.message}"
            raise BadInput("NovaConfigUnusable", cause, obstacle.remedy)
        if root.uuid in self._being_built:
            return self._waiting()
        notes = dict.fromkeys((*(_not_offered(snapshot) if self._builds else ()), *update.notes))
        message = ". ".join((f"The provider tree of {root.name} is in sync", *notes)) + "."
        return Verdict(True, "SyncedWithNotes" if notes else Reason.SYNCED, message)

    def _only_fence(
        self, snapshot: Snapshot, root: Provider | None, release: Collection[PciAddress]
    ) -> Verdict:
        """Write only fences, since what an unfinished decommission leaves is still schedulable."""
        fenced = self._store.read().history.fenced
        if root:
            self._tree.load(root.uuid)
            self._note_new_providers()
            update = self._new_update(root)
            planned = targets(snapshot, root, self._tree.children, self._builds, fenced)
            update.fence(planned, release)
            self._judge(snapshot, fenced, planned, update)
        else:
            self._judge_without_root(snapshot, fenced)
        self._fresh = self._is_audit_due = False
        message = "A decommission has begun, so only fences are written. See GPUDecommissioned."
        return Verdict(False, "Decommissioning", message)

    def _make_pass(
        self, snapshot: Snapshot, root: Provider, may_create: bool, release: Collection[PciAddress]
    ) -> TreeUpdate:
        update = self._new_update(root)
        ledger = update.ledger.current
        # Use the stored fences, since a command may have changed them after this snapshot.
        history = self._planner.history_for(snapshot, root)
        new_fences = history.fenced - self._store.read().effects.keys()  # No pass has judged them.

        def plan() -> list[Target]:
            self._note_new_providers()
            allocated = update.ledger.current.allocated
            return self._planner.plan(snapshot, root, history, allocated, self._being_built)

        # Deciding who owns a reservation needs a fresh copy of its provider.
        is_listed = self._just_read
        if new_fences:
            is_listed = self._read_for_fences(snapshot, root, new_fences, ledger)
            update.fence_first([each for each in plan() if each.gpu in new_fences])
        self._fenced_in_pass = history.fenced
        planned = plan()
        closing = any(each.is_closed or each.forecast for each in planned)
        needs_read = closing or ledger.reserved_before or ledger != self._last_ledger
        if needs_read and not is_listed:
            self._tree.relist(root.uuid)
            planned = plan()
        if self._tree.unread:
            self._tree.fill(self._tree.unread)
            planned = plan()
        update.fence(planned, release)
        try:
            update.begin(planned, may_create)
            with self._with_trait_names(snapshot):
                update.apply(planned, may_create)
        finally:  # The fences are in place, whatever becomes of the rest.
            self._judge(snapshot, history.fenced, planned, update)
        self._last_ledger = update.ledger.current
        return update

    def _read_for_fences(
        self, snapshot: Snapshot, root: Provider, cards: Set[PciAddress], ledger: TreeLedger
    ) -> bool:
        """Bring these cards' providers up to date. Return whether this pass has listed the tree."""
        is_listed = self._just_read
        if not is_listed:
            known = self._planner.providers_of(snapshot, root, cards)
            is_listed = self._read_ahead.recheck(root.uuid, known, ledger)
        # Ask again, since a listing may have shown more providers of these cards.
        self._tree.fill(self._planner.providers_of(snapshot, root, cards))
        return is_listed

    def _new_update(self, root: Provider) -> TreeUpdate:
        return TreeUpdate(self._tree, self._store, root, moves_over_capacity(self._release()))

    def _judge(
        self,
        snapshot: Snapshot,
        fenced: Collection[PciAddress],
        planned: Sequence[Target],
        update: TreeUpdate,
    ) -> None:
        used = update.reservations.used
        allocated = update.allocation.amounts
        earlier = self._store.read().effects
        tree = self._tree.providers
        found = effects(snapshot, fenced, planned, tree, used, allocated, earlier)
        if self._tree.root and self._tree.root.uuid in self._being_built:
            awaited = (gpu for gpu, effect in found.fences.items() if not effect.effective)
            found = replace(found, fences={**found.fences, **dict.fromkeys(awaited, AWAITS_NOVA)})
        self._set_effects(found)

    def _judge_without_root(self, snapshot: Snapshot, fenced: Collection[PciAddress]) -> None:
        if not self._waits_for_nova or self._nova_start.is_overdue(time.monotonic()):
            self._set_effects(effects(snapshot, fenced, [], {}, {}, {}, {}))
        else:
            self._set_effects(Effects(dict.fromkeys(fenced, AWAITS_NOVA)))

    def _note_new_providers(self) -> None:
        if self._waits_for_nova:
            self._being_built = self._nova_start.being_built(self._tree.providers, time.monotonic())

    def _set_effects(self, found: Effects) -> None:
        has_changed = found != self._observed.effects.value
        self._observed.effects.set(found)
        if has_changed and found.fences != self._store.read().effects:
            with self._store.update(urgent=True) as state:
                state.effects = dict(found.fences)

    def _read(self, snapshot: Snapshot, uuid: str | None) -> None:
        root, names = self._tree.root, _trait_names(snapshot)
        is_same_root = root and uuid in (None, root.uuid)
        # An idle resync costs one request. A fence does not wait for that shortcut to fail.
        is_idle = is_same_root and snapshot.health.fenced == self._last_fenced
        if not (self._tree.is_unchanged(names) if is_idle else self._resume(uuid, names)):
            self._tree.check_traits(names)
            if root and is_same_root:
                self._tree.relist(root.uuid)
        if not (root := self._tree.root) or uuid not in (None, root.uuid):
            earlier = self._store.read().trees
            found = self._finder.find(uuid or self._root_uuid, snapshot.host, earlier)
            self._tree.relist(found.uuid if found else None)
        self._fresh = True
        self._found_with = uuid
        self._just_read = self._is_audit_due = True

    def _resume(self, uuid: str | None, names: frozenset[str]) -> bool:
        if self._resumption is None:
            return False
        ledgers = self._store.read().trees
        return self._resumption.resume(self._finder.name, uuid or self._root_uuid, ledgers, names)

    def _audit(self, snapshot: Snapshot) -> None:
        """Audit the tree, but only after a fresh read, so that it never delays writing a change."""
        # A dry run's copy of a tree that the agent builds has providers that Placement lacks.
        if not self._is_audit_due or (self._dry_run and self._builds):
            return
        tree = ProviderTree(self._finder.name, self._tree.root, tuple(self._tree.children.values()))
        awaited = self._tree_audit.run(snapshot, tree)
        self._is_audit_due = False
        if self._waits_for_nova:
            self._nova_start.note_missing({*awaited, *self._being_built}, time.monotonic())

    def _invalidate(self) -> None:
        self._tree.forget_names()
        self._fresh = False

    @contextlib.contextmanager
    def _with_trait_names(self, snapshot: Snapshot) -> Iterator[None]:
        self._tree.ensure_traits(_trait_names(snapshot))
        try:
            yield
        finally:
            # Share the names last, or the operator would race to put the same traits on the root.
            self._observed.trait_names.set(_trait_names(snapshot))

    def _waiting(self) -> Verdict:
        if self._builds:
            message = "No provider is created while spec.maintenance is termination."
            return Verdict(False, "Terminating", message)
        return Verdict(
            False,
            Reason.WAITING_FOR_NOVA,
            f"Placement has no root provider for {self._finder.name} yet; nova-compute creates "
            "it. If Nova has another name for this host, set [placement] root_provider. On a "
            "host without Nova, set [placement] owner = agent.",
        )

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except AgentError as error:
            self.refresh()  # A write may have gone through although its answer was lost.
            if not isinstance(error, Unreachable):
                self._tree.forget_names()
            self._tree_audit.note_failure(error)
            self._observed.placement.set(Verdict.from_error(error))
            raise


def _not_offered(snapshot: Snapshot) -> Iterator[str]:
    why_not = snapshot.offering.why_not
    for reason in dict.fromkeys(why_not.values()):
        first, *others = (address for address, each in why_not.items() if each == reason)
        likewise = f". The same goes for {listed(others, 32)}" if others else ""
        yield f"{first} is not offered: {reason}{likewise}"


def _trait_names(snapshot: Snapshot) -> frozenset[str]:
    from_specs = (trait for offer in snapshot.offering.offers for trait in offer.traits)
    custom = (trait for trait in from_specs if trait.startswith("CUSTOM_"))
    return traits.FLAVOR_TRAITS.union(snapshot.root_traits, custom)
