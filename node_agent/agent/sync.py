"""One pass of the publishers, and its undoing."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.agent.builder import Order, SnapshotBuilder
from node_agent.features.kubelet import settings
from node_agent.model.errors import AgentError
from node_agent.model.health import Effects
from node_agent.model.host import Host
from node_agent.model.outcome import Change, Report, Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import annotation
from node_agent.policy.health.annotation import Annotation
from node_agent.publish.publisher import ObjectPublisher, ObservedState, Publisher
from node_agent.state.locks import OPERATION
from node_agent.state.store import Store


@dataclass(frozen=True, slots=True)
class Publishers:
    observed: ObservedState
    hypervisor: ObjectPublisher | None
    placement: Publisher | None
    others: tuple[Publisher, ...] = ()

    def __iter__(self) -> Iterator[Publisher]:
        return filter(None, (self.hypervisor, self.placement, *self.others))

    @property
    def fence_annotation(self) -> Annotation | None:
        """None while the Hypervisor has not been read. The fences on record then stand."""
        facts = self.observed.hypervisor.value
        if self.hypervisor is None:
            return annotation.parse(None)
        return annotation.parse(facts.fence_annotation) if facts else None


@dataclass(slots=True)
class Result:
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[AgentError] = field(default_factory=list)
    snapshot: Snapshot | None = None
    effects: Effects | None = None

    def document(self, dry_run: bool) -> dict[str, Any]:
        return {
            "changes": [dataclasses.asdict(change) for change in self.changes],
            "dryRun": dry_run,
            "warnings": self.warnings,
            "errors": [{"reason": error.reason, "message": str(error)} for error in self.errors],
        }

    def attempt(self, step: Callable[[], Verdict | None]) -> bool:
        """One system's failure does not stop the other's pass."""
        try:
            verdict = step()
        except AgentError as error:
            self.errors.append(error)
            return False
        if verdict and verdict.reason != "Synced":
            self.warnings.append(verdict.message)
        return True


def set_withdrawn(store: Store, withdrawn: bool) -> None:
    with store.update() as state:
        state.withdrawn = withdrawn


def make_publishers(
    conf: cfg.ConfigOpts,
    store: Store,
    report: Report,
    dry_run: bool,
    delete_providers: bool = False,
    release: Collection[PciAddress] = (),
) -> Publishers:
    """A client that is switched off is not imported."""
    observed = ObservedState()
    hypervisor: ObjectPublisher | None = None
    placement: Publisher | None = None
    if conf.placement.enabled:
        from node_agent.publish.placement.publisher import PlacementPublisher

        placement = PlacementPublisher(
            conf, store, observed, report, dry_run, delete_providers, release
        )
    if conf.kubernetes.enabled:
        from node_agent.publish.hypervisor.publisher import HypervisorPublisher

        hypervisor = HypervisorPublisher(conf, store, observed, report, dry_run)
    others: list[Publisher] = []
    if conf.koordinator.enabled:
        from node_agent.features.koordinator.publisher import KoordinatorPublisher

        others.append(KoordinatorPublisher(conf, observed, report, dry_run))
    if settings.annotates(conf):
        from node_agent.features.kubelet.annotations import AnnotationPublisher

        others.append(AnnotationPublisher(conf, report, dry_run))
    return Publishers(observed, hypervisor, placement, tuple(others))


def sync(conf: cfg.ConfigOpts, dry_run: bool) -> Result:
    read, store = survey.reader(conf, not dry_run), survey.open_store(conf, dry_run)
    removed = [] if dry_run else clear_up_trials(conf, store)
    result = make_pass(conf, read, store, dry_run, with_fabric=conf.fabric.enabled)
    result.changes[:0] = removed
    return result


def clear_up_trials(conf: cfg.ConfigOpts, store: Store) -> list[Change]:
    """Removes the test mdevs that a crash has left behind."""
    if not survey.open_store(conf, dry_run=True).read().lifecycle.test_mdevs:
        return []
    from node_agent.features.lifecycle import smoke_tests

    with store.exclusively(OPERATION):
        return [
            Change("host", "stop test mdev", each.uuid)
            for each in smoke_tests.clear_up(conf, store)
        ]


def publish_status(conf: cfg.ConfigOpts, store: Store, snapshot: Snapshot) -> Result:
    """The Hypervisor alone, for an operation's condition."""
    result = Result()
    with closing(make_publishers(conf, store, result.changes.append, dry_run=False)) as publishers:
        if (hypervisor := publishers.hypervisor) and not store.read().withdrawn:
            result.attempt(lambda: hypervisor.publish(snapshot))
    return result


def make_pass(
    conf: cfg.ConfigOpts,
    read: Callable[[], Host],
    store: Store,
    dry_run: bool,
    order: Order | None = None,
    release: Collection[PciAddress] = (),
    with_fabric: bool = False,
) -> Result:
    """`release` are GPUs on which every reservation ends, whoever made it."""
    result = Result()
    publishers = make_publishers(conf, store, result.changes.append, dry_run, release=release)
    with closing(publishers):
        if order is None:
            set_withdrawn(store, False)
        hypervisor = publishers.hypervisor
        # The Hypervisor names Placement's root, and then reports how Placement fared.
        readable = hypervisor and result.attempt(hypervisor.refresh)
        snapshot = SnapshotBuilder(conf, store).decide(read, publishers.fence_annotation, order)
        result.warnings += (*snapshot.host.warnings, *snapshot.warnings, *snapshot.health.notes)
        result.warnings += (each.message for each in snapshot.host.vendor.findings)
        if with_fabric:
            from node_agent.features.fabric import direct

            view, errors = direct.make_pass(conf, result.changes.append, dry_run)
            publishers.observed.fabric.set(view)
            result.errors += errors
            result.warnings += view.notes
        for other in filter(None, (publishers.placement, *publishers.others)):
            result.attempt(functools.partial(other.publish, snapshot))
        if hypervisor and readable:
            result.attempt(lambda: hypervisor.publish(snapshot))
    result.snapshot, result.effects = snapshot, publishers.observed.effects.value
    return result


def withdraw(conf: cfg.ConfigOpts, dry_run: bool, delete_providers: bool) -> Result:
    store, result = survey.open_store(conf, dry_run), Result()
    publishers = make_publishers(conf, store, result.changes.append, dry_run, delete_providers)
    with closing(publishers):
        set_withdrawn(store, True)  # A service that still runs must not put it all back.
        # The Hypervisor first: its operator would copy spec.customTraits to Placement again.
        for publisher in publishers:
            result.attempt(publisher.withdraw)
    return result


@contextlib.contextmanager
def closing(publishers: Publishers) -> Iterator[Publishers]:
    try:
        yield publishers
    finally:
        for publisher in publishers:
            publisher.close()
