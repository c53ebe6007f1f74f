"""Makes the snapshots, one at a time, and keeps the current one."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from node_agent.agent.allocations import Allocations, users_in
from node_agent.agent.builder import HistoryChange, OnNewFence, Scan, SnapshotBuilder
from node_agent.agent.runner import Clock
from node_agent.agent.scan_requests import WHOLE_HOST, ScanRequests, Scope
from node_agent.agent.sources import Sources
from node_agent.conf.settings import Settings
from node_agent.host.sysroot import origin_of
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.health import Effects
from node_agent.model.history import Card, CardChange, History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.provider import without_generations
from node_agent.model.signals import DcgmReading
from node_agent.model.snapshot import Snapshot
from node_agent.policy.doctor import settling
from node_agent.policy.health import annotation, manual
from node_agent.policy.health.annotation import Annotation
from node_agent.publish.publisher import ObservedState
from node_agent.state.record import State
from node_agent.state.store import DiskStore, MemoryStore, Store

_LOCK_SECONDS = 20.0
_SCAN_SECONDS = 0.2
"""A timer that ends this soon may have ended by the time that the scan judges its card."""


class Scanner:
    """Reads the sources, counts their evidence into the state, and builds the snapshot."""

    def __init__(
        self,
        settings: Callable[[], Settings],
        sources: Sources,
        observed: ObservedState,
        clock: Clock,
        dry_run: bool,
    ) -> None:
        self.current: Snapshot | None = None
        """The latest snapshot. It is None before the first scan, and after one that has failed."""
        self.requests = ScanRequests()
        """Ask here to have the service scan soon."""
        self.on_snapshot: Callable[[Snapshot], None] | None = None
        """The service's loop sets it, and is told of each new snapshot."""
        self.builder = SnapshotBuilder(settings, sources.features, clock.time)
        self.allocations = Allocations(settings, observed)
        self._settings = settings
        self._sources = sources
        self._observed = observed
        self._clock = clock
        self._dry_run = dry_run
        self._disk = DiskStore(settings().state_path, origin_of(settings().discovery.sysroot))
        self._lock = threading.RLock()
        self._read_ahead_lock = threading.RLock()
        self._settling = settling.Settling()
        self._last_scan: Scan | None = None
        self._effects_used: Effects | None = None
        self._is_booting = False
        self._to_remember: list[tuple[Snapshot, History]] = []
        # A reading that is no news to the publisher still replaces one that an operation has made.
        observed.tree.subscribe(self._on_tree, even_if_same=True)
        observed.effects.subscribe(self._on_effects)

    @property
    def is_service(self) -> bool:
        return self.on_snapshot is not None

    @functools.cached_property
    def store(self) -> Store:
        return self._disk.copy_for_dry_run() if self._dry_run else self._disk

    @property
    def state(self) -> State:
        """The state as the last scan has left it."""
        if self.builder.stored is None:
            self.scan()
        assert self.builder.stored
        return self.builder.stored

    def card(self, address: PciAddress) -> Card:
        """Return the stored record of a card, or of the card that has this VF."""
        state = self.state
        return manual.card_at(address, state.history, state.gpus)

    def snapshot(self) -> Snapshot:
        """Return the current snapshot. The host is scanned only if there is none."""
        return self.current or self.scan()

    def scan(
        self,
        change: HistoryChange | None = None,
        anew: bool = True,
        save: bool = False,
        scope: Scope = WHOLE_HOST,
    ) -> Snapshot:
        """Scan the host, and make a person's change to the history if there is one.

        Without `anew`, the sources that the service follows are not waited for. The service always
        saves the evidence. A command does so only with `save`, and else changes nothing.
        """
        scrape = None
        if anew or not self.is_service:
            self._sources.read_holders_anew()
            scrape = self._sources.scrape()
        if scope.is_whole and self.is_service and self.current:
            self.read_ahead()
            scope = Scope()
        read = functools.partial(self._read, scrape, scope)
        with self.exclusively():
            if not (save or self.is_service):
                self._last_scan = self.builder.record(self._peek(), read, None, change, True)
                return self._make_current(self._build())
            scan = self.builder.record(self.store, read, self.fence_annotation(), change)
            snapshot = self._finish(scan)
            self.remember()
            return snapshot

    def scan_for_loop(self, scope: Scope, on_new_fence: OnNewFence) -> Snapshot:
        """Scan as the service does for an event, and put off whatever a fence need not wait for.

        The caller must call `remember` afterwards, which tells the features of this scan.
        """
        read = functools.partial(self._read, None, scope)
        with self.exclusively():
            scan = self.builder.record(
                self.store, read, self.fence_annotation(), on_new_fence=on_new_fence, may_stage=True
            )
            return self._finish(scan)

    def read_ahead(self) -> None:
        """Read all of sysfs for the next scan, without keeping other scans waiting."""
        with _holding(self._read_ahead_lock):
            self._sources.read_ahead()

    def remember(self) -> None:
        """Tell the features of the saved scans that they have not heard of, the oldest first."""
        with self.exclusively():
            while self._to_remember:
                snapshot, history = self._to_remember.pop(0)
                for source in self._sources.features:
                    source.remember(snapshot, history)

    def reread(
        self, holders: bool = False, allocations: bool = False, cards: bool = False
    ) -> Snapshot:
        """Return the last scan with some sources read anew, as just before or after a change.

        `holders` are the guests and pods, and `cards` the known GPUs with their vGPUs.
        """
        if self.current is None:
            self.scan()
        elif holders:
            self._sources.read_holders_anew()
        tree = None
        if allocations and self.allocations.latest:
            tree = self.allocations.read(self.snapshot().host, self._disk.peek().read().trees)
        with self.exclusively():
            assert self._last_scan
            host = self._sources.with_holders(self._last_scan.host)
            if cards:
                host = self._sources.with_cards_read_again(host)
            self._last_scan = replace(self._last_scan, host=host)
            if tree:
                self.allocations.latest = tree
            return self._make_current(self._build())

    def amend(self, changes: Mapping[PciAddress, CardChange]) -> None:
        """Save changes to the cards' records without a scan. The next snapshot has them."""
        with self.exclusively():
            with self.store.update() as state:
                state.history = state.history.changing(changes)
            if scan := self._last_scan:
                self.builder.stored = replace(
                    scan.state, history=scan.state.history.changing(changes)
                )
                self._last_scan = replace(scan, state=self.builder.stored)

    def refresh(self) -> None:
        """Build the last scan's snapshot again, if a pass or an operation has made it stale."""
        with self.exclusively():
            scan = self._last_scan
            assert scan
            lifecycle = self.store.read().lifecycle
            tree_used = self.current.placement if self.current else None
            if (
                lifecycle != scan.state.lifecycle
                or without_generations(self.allocations.latest) != without_generations(tree_used)
                or self._observed.effects.value != self._effects_used
            ):
                self._last_scan = replace(scan, state=replace(scan.state, lifecycle=lifecycle))
                self._make_current(self._build())

    def count_allocations(self) -> bool:
        """Record what a command's pass has read in Placement. Return whether a card's use changed.

        In the service, the next scan does that.
        """
        if self.is_service or not (self.current and self._last_scan):
            return False
        with self.exclusively():
            uses_before = self.current.uses
            state = replace(self._last_scan.state, trees=self.store.read().trees)
            self._last_scan = replace(self._last_scan, state=state)
            if self.current.placement != self.allocations.latest:
                self.current = self._build()
            uses = self._follow_use(self.current).uses
            self.remember()
            return uses != uses_before

    def enter_boot(self) -> bool:
        """Work without libvirt and the servers if the host really is still booting, and say so."""
        known_guests = self._disk.peek().read().history.tenants
        self._is_booting = self._sources.go_without_libvirt(known_guests)
        return self._is_booting

    def fence_annotation(self) -> Annotation | None:
        """Return None while the Hypervisor has not been read. The fences on record then stand."""
        if not self._settings().kubernetes.enabled:
            return annotation.parse(None)
        # In this order, since the announcement ends as soon as the facts have it.
        announced = self._observed.announced_fences.value or {}
        if (facts := self._observed.hypervisor.value) is None:
            return None
        # A watch can be behind the last read, so it must not lift a fence.
        return annotation.parse(facts.fence_annotation).adding(announced)

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        """Keep other threads from scanning."""
        return _holding(self._lock)

    def has_foreign_state(self) -> bool:
        """Whether the state directory is about another host, as when a capture is replayed."""
        return self._disk.is_of_another_sysroot()

    def _read(self, scrape: DcgmReading | None, scope: Scope, stored: State) -> Host:
        return self._sources.read(scrape, self._widened(scope, stored))

    def _widened(self, scope: Scope, stored: State) -> Scope:
        """Add the cards that must not be judged by an earlier reading."""
        if scope.is_whole or not (self.current and self.builder.stored):
            return WHOLE_HOST
        soon = self.builder.clock() + _SCAN_SECONDS
        timers = (*self.current.health.timers.items(), *self.builder.fence_at.items())
        functions = scope.functions.union(card for card, ends_at in timers if ends_at <= soon)
        # Where another process has changed a card's record, it has seen something newer.
        return Scope(functions | stored.history.cards_unlike(self.builder.stored.history))

    def _peek(self) -> Store:
        """Return a copy of the state. A capture that has none here replays at its recorded time."""
        store = self._disk.peek()
        recording = self._sources.recording
        if recording.state is None or store.read().gpus:
            return store
        self.builder.clock = lambda: recording.recorded_at
        return MemoryStore(recording.state)

    def _build(self) -> Snapshot:
        assert self._last_scan
        self._effects_used = self._observed.effects.value
        snapshot = self.builder.build(self._last_scan, self.allocations.latest, self._effects_used)
        return replace(snapshot, is_booting=True) if self._is_booting else snapshot

    def _finish(self, scan: Scan) -> Snapshot:
        """Record a saved scan's findings and the cards' use, and make the result current."""
        self._last_scan = scan
        snapshot = self._build()
        if fenced := self.builder.fence_findings(self.store, scan, snapshot, self.is_service):
            self._last_scan = fenced
            snapshot = self._build()
        return self._follow_use(snapshot)

    def _follow_use(self, snapshot: Snapshot) -> Snapshot:
        assert self._last_scan
        if followed := self.builder.follow_use(self.store, self._last_scan, snapshot):
            self._last_scan = followed
            snapshot = self._build()
        snapshot = self._make_current(snapshot)
        if not self._dry_run:
            self._to_remember.append((snapshot, self._last_scan.state.history))
        return snapshot

    def _make_current(self, snapshot: Snapshot) -> Snapshot:
        if self.is_service:
            now = self._clock.monotonic()
            settled = self._settling.filter(snapshot.findings, now, settling.in_flux(snapshot))
            snapshot = replace(snapshot, findings=settled)
        self.current = snapshot
        if self.on_snapshot:
            self.on_snapshot(snapshot)
        return snapshot

    def _on_effects(self) -> None:
        """Show what Placement has now. That needs no scan, which would delay the next event's."""
        if self.is_service and self.current:
            with contextlib.suppress(AgentError):  # The next scan takes them in.
                self.refresh()

    def _on_tree(self) -> None:
        """Take the allocations that the publisher has read, and scan if they have changed."""
        earlier = self.allocations.latest
        latest = self._observed.tree.value
        self.allocations.latest = latest
        if users_in(earlier) != users_in(latest):
            self.requests.for_source("placement")
        elif without_generations(earlier) != without_generations(latest):
            self._on_effects()


@contextlib.contextmanager
def _holding(lock: "threading.RLock") -> Iterator[None]:
    if not lock.acquire(timeout=_LOCK_SECONDS):
        raise Unreachable("NotReady", "The host cannot be read now", "See the agent's log.")
    try:
        yield
    finally:
        lock.release()
