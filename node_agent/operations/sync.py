"""One pass of the publishers, and its undoing."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from oslo_config import cfg

from node_agent.model.errors import AgentError
from node_agent.model.outcome import Change, Report, Verdict
from node_agent.operations import survey
from node_agent.publish.publisher import Exchange, Publisher
from node_agent.state.store import Store


@dataclass(frozen=True, slots=True)
class Publishers:
    exchange: Exchange
    hypervisor: Publisher | None
    placement: Publisher | None

    def __iter__(self) -> Iterator[Publisher]:
        return filter(None, (self.hypervisor, self.placement))


@dataclass(slots=True)
class Result:
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[AgentError] = field(default_factory=list)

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
) -> Publishers:
    """A client that is switched off is not imported."""
    exchange = Exchange()
    hypervisor: Publisher | None = None
    placement: Publisher | None = None
    if conf.placement.enabled:
        from node_agent.publish.placement import PlacementPublisher

        placement = PlacementPublisher(conf, store, exchange, report, dry_run, delete_providers)
    if conf.kubernetes.enabled:
        from node_agent.publish.hypervisor import HypervisorPublisher

        hypervisor = HypervisorPublisher(conf, store, exchange, report, dry_run)
    return Publishers(exchange, hypervisor, placement)


def sync(conf: cfg.ConfigOpts, dry_run: bool) -> Result:
    host = survey.read_all(conf)
    store, result = survey.open_store(conf, dry_run), Result()
    with _closing(make_publishers(conf, store, result.changes.append, dry_run)) as publishers:
        set_withdrawn(store, False)
        intent = survey.decide(conf, host, store)
        result.warnings += (*host.warnings, *intent.warnings)
        hypervisor, placement = publishers.hypervisor, publishers.placement
        # The Hypervisor names Placement's root, and then reports how Placement fared.
        readable = hypervisor and result.attempt(hypervisor.refresh)
        if placement:
            result.attempt(lambda: placement.publish(intent))
        if hypervisor and readable:
            result.attempt(lambda: hypervisor.publish(intent))
    return result


def withdraw(conf: cfg.ConfigOpts, dry_run: bool, delete_providers: bool) -> Result:
    store, result = survey.open_store(conf, dry_run), Result()
    publishers = make_publishers(conf, store, result.changes.append, dry_run, delete_providers)
    with _closing(publishers):
        set_withdrawn(store, True)  # A service that still runs must not put it all back.
        # The Hypervisor first: its operator would copy spec.customTraits to Placement again.
        for publisher in publishers:
            result.attempt(publisher.withdraw)
    return result


@contextlib.contextmanager
def _closing(publishers: Publishers) -> Iterator[Publishers]:
    try:
        yield publishers
    finally:
        for publisher in publishers:
            publisher.close()
