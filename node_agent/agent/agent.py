"""The one Agent behind the service, every command and the API."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from node_agent.agent.builder import HistoryChange
from node_agent.agent.changes import ChangeFeed, Changes, Reconciled
from node_agent.agent.parts import Reconciler, Source
from node_agent.agent.runner import Clock, Runner
from node_agent.agent.scan_requests import WHOLE_HOST, Scope
from node_agent.agent.scanner import Scanner
from node_agent.agent.sources import Sources
from node_agent.conf.settings import Settings
from node_agent.control.sysfs import Machine
from node_agent.host.sysroot import origin_of
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Purpose
from node_agent.publish.publisher import FeatureStatus, ObservedState, Publisher
from node_agent.state.store import Store

if TYPE_CHECKING:
    from node_agent.agent.publishing import Publishing
    from node_agent.agent.task import Task
    from node_agent.agent.tasks import Tasks
    from node_agent.publish.hypervisor.contents import Contents
    from node_agent.publish.metrics import Metrics

P = TypeVar("P", bound=Source | Reconciler)


@dataclass(frozen=True)
class Parts:
    """What the features add to an Agent. Each function may give None."""

    sources: Sequence[Callable[["Agent"], Source | None]] = ()
    reconcilers: Sequence[Callable[["Agent"], Reconciler | None]] = ()
    conditions: Sequence[str] = ()


class Agent:
    """Offers the current snapshot, a card to change, and a pass that brings the servers in sync.

    A command builds one, uses it and closes it. In the service, a ReconcileLoop keeps the same
    kind of Agent current. Clients and reconcilers are built when they are first needed.
    """

    def __init__(
        self,
        settings: Settings,
        parts: Parts,
        dry_run: bool,
        publishes: bool = True,
        clock: Clock = time,
    ) -> None:
        """Without `publishes`, it writes only to Placement, and only if it has credentials."""
        self.settings = settings
        self.dry_run = dry_run
        self.observed = ObservedState()
        self.changes = ChangeFeed(dry_run)
        self.runner = Runner(clock, lambda: self.settings.discovery.interval)
        features = [*filter(None, (make(self) for make in parts.sources))]
        self.sources = Sources(lambda: self.settings, features, keeps_copies=not dry_run)
        self.scanner = Scanner(lambda: self.settings, self.sources, self.observed, clock, dry_run)
        self._parts = parts
        self._publishes = publishes

    def snapshot(self) -> Snapshot:
        """Return the current snapshot. The host is scanned only if there is none."""
        return self.scanner.snapshot()

    def acquire(
        self, card: PciAddress, purpose: Purpose, result: Changes | None = None, force: bool = False
    ) -> AbstractContextManager["Task"]:
        """Take a card in order to change it, or raise with all that stands in the way.

        Inside the block it is locked, fenced and free. `result` gets the warnings, and an error
        if the fence cannot be lifted afterwards. `force` goes ahead where no fence can hold.
        """
        return self.tasks.acquire(card, purpose, result, force)

    def reconcile(
        self,
        change: HistoryChange | None = None,
        release: Collection[PciAddress] = (),
        anew: bool = True,
        with_features: bool = False,
        scope: Scope = WHOLE_HOST,
        with_hypervisor: bool = True,
    ) -> Reconciled:
        """Scan, apply the change, and bring every server in sync.

        Every reservation on the GPUs in `release` ends, whoever made it.
        """
        publishing = self.publishing
        # The Hypervisor has the fence annotation, and names Placement's root. The service
        # watches both, so there a fence need not wait for Kubernetes.
        is_watched = self.is_service and not anew
        with self.changes.collecting() as result:
            if change is None:
                with self.store.update() as state:
                    state.withdrawn = False
            was_read = False
            if with_hypervisor and not is_watched:
                was_read = result.attempt(publishing.read_hypervisor)
            snapshot = self.scanner.scan(change, anew, save=True, scope=scope)
            result.warnings += (*snapshot.warnings, *snapshot.health.notes)
            result.warnings += (finding.message for finding in snapshot.host.vendor.findings)
            if with_features:
                for reconciler in self.reconcilers:
                    reconciler.sync(result)
            placement_failure = publishing.publish(result, release)
            # The pass has read the allocations and judged the fences, which the status shows.
            if result.attempt(self.scanner.refresh) and self.scanner.count_allocations():
                placement_failure = publishing.publish(result)
                result.attempt(self.scanner.refresh)
            if with_hypervisor and (was_read or is_watched):
                publishing.publish_status(result, read_first=is_watched)
        return Reconciled(self.scanner.current or snapshot, result, placement_failure)

    def part(self, kind: type[P]) -> P:
        """Return the source or the reconciler of a feature that is switched on."""
        parts = self.sources.features if issubclass(kind, Source) else self.reconcilers
        return next(part for part in parts if isinstance(part, kind))

    def status_contents(self, with_placement: bool) -> "Contents":
        from node_agent.publish.hypervisor.contents import Contents

        statuses = [reconciler.status for reconciler in self.reconcilers]
        features = FeatureStatus(self._parts.conditions, statuses)
        return Contents(self.observed, features, with_placement)

    def close(self) -> None:
        self.runner.stop()
        if "publishing" in vars(self):
            self.publishing.close()
        if not self.is_service:  # The service's threads read the sources until the process ends.
            self.sources.close()

    @property
    def is_service(self) -> bool:
        return self.scanner.is_service

    @property
    def store(self) -> Store:
        return self.scanner.store

    @property
    def machine(self) -> Machine:
        origin = origin_of(self.settings.discovery.sysroot)
        return Machine(origin, self.settings.devices.device_timeout)

    @cached_property
    def reconcilers(self) -> list[Reconciler]:
        return [*filter(None, (make(self) for make in self._parts.reconcilers))]

    @cached_property
    def tasks(self) -> "Tasks":
        """The rest of the one way to change cards: asking first, several at once, and recovery."""
        from node_agent.agent.surroundings import SurroundingsReader
        from node_agent.agent.tasks import Tasks

        def publish(change: HistoryChange, scope: Scope) -> Reconciled:
            # Nobody waits for a controller's result, and the status follows by itself.
            is_awaited = not (self.runner.has_threads and self.runner.is_calling)
            return self.reconcile(change, anew=False, scope=scope, with_hypervisor=is_awaited)

        around = SurroundingsReader(self.settings, self.sources, self.observed, self.scanner)
        return Tasks(self.scanner, self.sources, around, publish, self.runner.clock, self.dry_run)

    @cached_property
    def metrics(self) -> "Metrics":
        from node_agent.publish.metrics import Metrics

        return Metrics(lambda: self.scanner.current, self.observed)

    @cached_property
    def publishing(self) -> "Publishing":
        """The publishers. A client that is switched off is not imported."""
        from node_agent.agent.publishing import Publishing

        settings = self.settings
        shared = self.store, self.observed, self.changes.report, self.dry_run
        placement = None
        if settings.placement.enabled and (self._publishes or settings.placement_login):
            from node_agent.publish.placement.publisher import PlacementPublisher

            client = self.scanner.allocations.client
            placement = PlacementPublisher(
                settings, lambda: self.settings.nova.release, client, *shared, self.is_service
            )
        hypervisor = None
        if settings.kubernetes.enabled and self._publishes:
            from node_agent.publish.hypervisor.publisher import HypervisorPublisher

            contents = self.status_contents(settings.placement.enabled)
            hypervisor = HypervisorPublisher(settings, *shared, contents)
        else:
            self.observed.hypervisor.tried.set()
        others: list[Publisher] = []
        if self._publishes:
            others = [publisher for part in self.reconcilers for publisher in part.publishers()]
        return Publishing(
            hypervisor,
            placement,
            others,
            self.store,
            self.snapshot,
            lambda: self.settings.discovery.interval,
            lambda: self.changes.count,
            self.scanner.allocations.pace,
            settings.placement.start_spread,
        )
