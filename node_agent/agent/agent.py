"""The one Agent behind the service, every command and the API."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from node_agent.agent.builder import HistoryChange, Scan, SnapshotBuilder
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler, Source
from node_agent.agent.sources import Sources
from node_agent.clients.pace import Pace
from node_agent.conf.settings import Settings
from node_agent.control.sysfs import Machine
from node_agent.host.sysroot import origin_of
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.health import Effects
from node_agent.model.outcome import Change, Report
from node_agent.model.pci import PciAddress
from node_agent.model.provider import NOT_READ_YET, TreeReading, without_generations
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor import audit
from node_agent.policy.health import annotation
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.owners import CYBORG_TRAIT
from node_agent.publish.publisher import FeatureStatus, ObservedState
from node_agent.state.store import DiskStore, MemoryStore, Store
from node_agent.threads import Trigger

if TYPE_CHECKING:
    from node_agent.agent.publishing import Publishing
    from node_agent.clients.placement import PlacementClient
    from node_agent.publish.metrics import Metrics

P = TypeVar("P", bound=Source | Reconciler)

_SCAN_LOCK_SECONDS = 20.0


class Agent:
    """Holds the current snapshot, applies changes, and reconciles the servers with it.

    A command builds one, uses it and closes it. In the service, a ReconcileLoop keeps the same
    kind of Agent current. Clients and reconcilers are built when they are first needed.
    """

    def __init__(
        self,
        settings: Settings,
        dry_run: bool = False,
        sources: Sequence[Callable[["Agent"], Source | None]] = (),
        reconcilers: Sequence[Callable[["Agent"], Reconciler | None]] = (),
        conditions: Sequence[str] = (),
    ) -> None:
        self.settings = settings
        self.dry_run = dry_run
        self.current: Snapshot | None = None
        """The latest snapshot. It is None before the first scan, and after one that has failed."""
        self.observed = ObservedState()
        self.wake = Trigger()
        """Pull it to have the service scan soon."""
        self.on_snapshot: Callable[[Snapshot], None] | None = None
        """The service's loop sets it, and is told of each new snapshot."""
        self.on_change: list[Report] = []
        self.is_booting = False
        """Whether neither libvirt nor Nova has started, so that nobody can take a card."""
        self.origin = origin_of(settings.discovery.sysroot)
        features = [*filter(None, (make(self) for make in sources))]
        self.sources = Sources(lambda: self.settings, features, keeps_copies=not dry_run)
        self.builder = SnapshotBuilder(lambda: self.settings, features)
        self._make_reconcilers = reconcilers
        self._conditions = conditions
        self._disk = DiskStore(settings.state_path, self.origin)
        self._changes_made = 0
        self._scanning = threading.RLock()
        self._settling = audit.Settling()
        self._last_scan: Scan | None = None
        self._effects_used: Effects | None = None
        self._placement = TreeReading(None, NOT_READ_YET) if settings.placement_login else None
        self.observed.tree.subscribe(self._on_tree)
        self.observed.effects.subscribe(self._on_effects)

    @property
    def is_service(self) -> bool:
        return self.on_snapshot is not None

    def snapshot(self) -> Snapshot:
        """Return the current snapshot. The host is scanned only if there is none."""
        return self.current or self.scan()

    def scan(
        self,
        change: HistoryChange | None = None,
        anew: bool = True,
        save: bool = False,
        only: Collection[str] = (),
    ) -> Snapshot:
        """Scan the host, and make a person's change to the history if there is one.

        Without `anew`, the sources that the service follows are not waited for. The service always
        saves the evidence. A command does so only with `save`, and else changes nothing.
        `only` are the PCI functions that events have named, if nothing else calls for the scan.
        """
        anew, save = anew or not self.is_service, save or self.is_service
        if anew:
            self.sources.read_holders_anew()
        scrape = self.sources.scrape() if anew else None
        with self.scanning():
            store = self.store if save else self._peek()
            requested = self.fence_annotation() if save else None
            read = functools.partial(self.sources.read, scrape, only)
            self._last_scan = scan = self.builder.record(store, read, requested, change, not save)
            snapshot = self._build(scan)
            if save and (
                fenced := self.builder.fence_findings(store, scan, snapshot, self.is_service)
            ):
                self._last_scan, snapshot = fenced, self._build(fenced)
            return self._follow_use(snapshot) if save else self._make_current(snapshot)

    def reread(
        self, holders: bool = False, allocations: bool = False, cards: bool = False
    ) -> Snapshot:
        """Return the last scan with some sources read anew, as just before or after a change.

        `holders` are the guests and pods, and `cards` the known GPUs with their vGPUs.
        """
        if self.current is None:
            self.scan()
        elif holders:
            self.sources.read_holders_anew()
        placement = self._read_placement() if allocations else None
        with self.scanning():
            assert self._last_scan
            host = self.sources.with_holders(self._last_scan.host)
            host = self.sources.with_cards_read_again(host) if cards else host
            self._last_scan = replace(self._last_scan, host=host)
            self._placement = placement or self._placement
            return self._make_current(self._build(self._last_scan))

    def reconcile(
        self,
        change: HistoryChange | None = None,
        release: Collection[PciAddress] = (),
        anew: bool = True,
        with_features: bool = False,
    ) -> tuple[Snapshot, Changes]:
        """Scan, apply the change, and bring every server in sync. Return the snapshot too.

        Every reservation on the GPUs in `release` ends, whoever made it.
        """
        publishing = self.publishing
        with self.collecting() as result:
            if change is None:
                self.set_withdrawn(False)
            # The Hypervisor has the fence annotation, and names Placement's root.
            is_readable = result.attempt(publishing.read_hypervisor)
            snapshot = self.scan(change, anew, save=True)
            result.warnings += (*snapshot.warnings, *snapshot.health.notes)
            result.warnings += (each.message for each in snapshot.host.vendor.findings)
            for reconciler in self.reconcilers if with_features else ():
                reconciler.sync(result)
            publishing.publish(result, release)
            # The pass has read the allocations and judged the fences, which the status shows.
            if result.attempt(self._rebuild_last) and self._allocations_change_use():
                publishing.publish(result)
                result.attempt(self._rebuild_last)
            if is_readable:
                publishing.publish_status(result)
        return self.current or snapshot, result

    def activity_of(self, provider_uuid: str) -> tuple[int, bool] | None:
        """Ask for a provider's generation, and whether it has allocations. None if it is gone."""
        return self._placement_client.activity(provider_uuid)

    def publish_lifecycle(self) -> list[str]:
        """Publish the lifecycle that an operation has just saved, and return warnings."""
        self._rebuild_last()
        self.publishing.publish_status(result := Changes.none(self.dry_run))
        return [failure.message for failure in result.errors]

    def enter_boot(self) -> None:
        """Work without libvirt and the servers, if the host really is still booting."""
        self.is_booting = self.sources.go_without_libvirt()

    def set_withdrawn(self, withdrawn: bool) -> None:
        with self.store.update() as state:
            state.withdrawn = withdrawn

    def report(self, change: Change) -> None:
        """Tell the log and the running operations of a change that has just been made."""
        self._changes_made += 1
        for listener in list(self.on_change):
            listener(change)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Changes]:
        """Yield a result that gets every change reported meanwhile, by whichever thread."""
        result = Changes.none(self.dry_run)
        self.on_change.append(listener := result.changes.append)
        try:
            yield result
        finally:
            self.on_change.remove(listener)

    @contextlib.contextmanager
    def scanning(self) -> Iterator[None]:
        """Keep other threads from scanning."""
        if not self._scanning.acquire(timeout=_SCAN_LOCK_SECONDS):
            raise Unreachable("NotReady", "The host cannot be read now", "See the agent's log.")
        try:
            yield
        finally:
            self._scanning.release()

    def fence_annotation(self) -> Annotation | None:
        """Return None while the Hypervisor has not been read. The fences on record then stand."""
        if not self.settings.kubernetes.enabled:
            return annotation.parse(None)
        facts = self.observed.hypervisor.value
        return annotation.parse(facts.fence_annotation) if facts else None

    def part(self, kind: type[P]) -> P:
        """Return the source or the reconciler of a feature that is switched on."""
        parts = self.sources.features if issubclass(kind, Source) else self.reconcilers
        return next(each for each in parts if isinstance(each, kind))

    def close(self) -> None:
        if "publishing" in vars(self):
            self.publishing.close()
        if not self.is_service:  # The service's threads read the sources until the process ends.
            self.sources.close()

    @cached_property
    def store(self) -> Store:
        return self._disk.copy_for_dry_run() if self.dry_run else self._disk

    @property
    def machine(self) -> Machine:
        return Machine(self.origin, self.settings.devices.device_timeout)

    @cached_property
    def reconcilers(self) -> list[Reconciler]:
        return [*filter(None, (make(self) for make in self._make_reconcilers))]

    @cached_property
    def metrics(self) -> "Metrics":
        from node_agent.publish.metrics import Metrics

        return Metrics(lambda: self.current, self.observed)

    @cached_property
    def publishing(self) -> "Publishing":
        """The publishers. A client that is switched off is not imported."""
        from node_agent.agent.publishing import Publishing

        settings, hypervisor, placement = self.settings, None, None
        shared = self.store, self.observed, self.report, self.dry_run
        if settings.placement.enabled:
            from node_agent.publish.placement.publisher import PlacementPublisher

            placement = PlacementPublisher(
                settings, lambda: self.settings.nova.release, self._placement_client, *shared
            )
        if settings.kubernetes.enabled:
            from node_agent.publish.hypervisor.publisher import HypervisorPublisher

            features = FeatureStatus(self._conditions, [each.status for each in self.reconcilers])
            hypervisor = HypervisorPublisher(settings, *shared, features)
        others = [publisher for each in self.reconcilers for publisher in each.publishers()]
        return Publishing(
            hypervisor,
            placement,
            others,
            self.store,
            self.snapshot,
            lambda: self.settings.discovery.interval,
            lambda: self._changes_made,
            self._pace,
            settings.placement.start_spread,
        )

    @cached_property
    def _pace(self) -> Pace:
        return Pace(lambda: self.settings.discovery.interval)

    @cached_property
    def _placement_client(self) -> "PlacementClient":
        from node_agent.clients.placement import PlacementClient
        from node_agent.clients.placement_session import PlacementSession

        assert self.settings.placement_login, "the configuration was loaded without credentials"
        return PlacementClient(PlacementSession(self.settings.placement_login(), self._pace))

    def _peek(self) -> Store:
        """Return a copy of the state. A capture that has none here replays at its recorded time."""
        store, recording = self._disk.peek(), self.sources.recording
        if recording.state is None or store.read().gpus:
            return store
        self.builder.clock = lambda: recording.recorded_at
        return MemoryStore(recording.state)

    def _build(self, scan: Scan) -> Snapshot:
        self._effects_used = self.observed.effects.value
        return self.builder.build(scan, self._placement, self._effects_used)

    def _follow_use(self, snapshot: Snapshot) -> Snapshot:
        """Finish a scan that is saved: record the cards' use, and make the result current."""
        assert self._last_scan
        if followed := self.builder.follow_use(self.store, self._last_scan, snapshot):
            self._last_scan, snapshot = followed, self._build(followed)
        snapshot = self._make_current(snapshot)
        for source in self.sources.features if not self.dry_run else ():
            source.remember(snapshot, self._last_scan.state.history)
        return snapshot

    def _allocations_change_use(self) -> bool:
        """Count what a command's pass has read in Placement. The service's next scan does that."""
        if self.is_service or not (self.current and self._last_scan):
            return False
        with self.scanning():
            stored = replace(self._last_scan.state, trees=self.store.read().trees)
            self._last_scan, before = replace(self._last_scan, state=stored), self.current.uses
            if self.current.placement != self._placement:
                self.current = self._build(self._last_scan)
            return self._follow_use(self.current).uses != before

    def _make_current(self, snapshot: Snapshot) -> Snapshot:
        if self.is_service:
            settled = self._settling.filter(audit.past_grace(snapshot), time.monotonic())
            snapshot = replace(snapshot, findings=settled)
        self.current = snapshot
        if self.on_snapshot:
            self.on_snapshot(snapshot)
        return snapshot

    def _rebuild_last(self) -> None:
        """Build the last scan's snapshot again, if a pass or an operation has made it stale."""
        with self.scanning():
            scan, lifecycle = self._last_scan, self.store.read().lifecycle
            assert scan
            built = self.current.placement if self.current else None
            if (
                lifecycle != scan.state.lifecycle
                or without_generations(self._placement) != without_generations(built)
                or self.observed.effects.value != self._effects_used
            ):
                self._last_scan = replace(scan, state=replace(scan.state, lifecycle=lifecycle))
                self._make_current(self._build(self._last_scan))

    def _read_placement(self) -> TreeReading | None:
        if self._placement is None:
            return None
        from node_agent.publish.placement import reader

        trees, host = self._disk.peek().read().trees, self.snapshot().host
        try:
            client = self._placement_client
            root = reader.find_root(client, self.settings, self.observed, host, trees)
            return TreeReading(reader.read_tree(client, self.settings.root_provider, root))
        except AgentError as error:
            return TreeReading(self._placement.tree, error)

    def _on_effects(self) -> None:
        """Show what Placement has now. That needs no scan, which would delay the next event's."""
        if self.is_service and self.current:
            with contextlib.suppress(AgentError):  # The next scan takes them in.
                self._rebuild_last()

    def _on_tree(self) -> None:
        """Take the allocations that the publisher has read, and scan if they have changed."""
        earlier, self._placement = self._placement, self.observed.tree.value
        if _users_in(earlier) != _users_in(self._placement):
            self.wake.pull()
        elif without_generations(earlier) != without_generations(self._placement):
            self._on_effects()


def _users_in(reading: TreeReading | None) -> object:
    allocations = reading.tree.allocations if reading and reading.tree else {}
    children = reading.tree.children if reading and reading.tree else ()
    cyborgs = {each.name for each in children if CYBORG_TRAIT in each.traits}
    in_use = {uuid: each for uuid, each in allocations.items() if each}
    return reading and str(reading.error), in_use, cyborgs
