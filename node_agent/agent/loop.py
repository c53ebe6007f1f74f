"""Keeps the service's Agent current: it scans on every event and interval."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Set

from node_agent.agent.agent import Agent
from node_agent.agent.log import ServiceLog
from node_agent.agent.poller import Poller
from node_agent.agent.scan_requests import WHOLE_HOST, Scope
from node_agent.host import folders
from node_agent.model.errors import AgentError
from node_agent.model.health import Effects
from node_agent.model.pci import PciAddress
from node_agent.model.provider import without_generations
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Topic
from node_agent.policy.health.annotation import Annotation
from node_agent.state.store import is_state_file
from node_agent.threads import spawn

LOG = logging.getLogger(__name__)

_STUCK_SECONDS = 30.0
_TIMER_SLACK = 0.01
_WATCH_SECONDS = 3.0
"""How often a fence is looked after, if something that sends no event could undo it."""


class ReconcileLoop:
    """Makes an Agent the service. Every thread of the core and the features starts here."""

    def __init__(self, agent: Agent) -> None:
        """Raise for whatever is wrong with the set-up. A server that is down is no such thing."""
        self._agent = agent
        self._log = ServiceLog(agent.dry_run)
        agent.scanner.on_snapshot = self._on_snapshot  # From here on, the agent is the service.
        self._publishing = agent.publishing
        self._metrics = agent.metrics
        self._poller = Poller(agent)
        self._annotation_used: Annotation | None = None
        self._timer_at = math.inf
        self._watch_at = 0.0
        self._published: Snapshot | None = None
        self._expected_by = time.monotonic() + agent.settings.libvirt.timeout
        agent.changes.listeners.append(self._log.change)
        agent.observed.hypervisor.subscribe(self._on_hypervisor_change)
        agent.observed.announced_fences.subscribe(self._on_hypervisor_change)
        findings = agent.observed.tree_findings
        findings.subscribe(lambda: self._log.tree_findings(findings.value or ()))

    @property
    def is_stuck(self) -> bool:
        return self.overdue() > _STUCK_SECONDS

    def overdue(self) -> float:
        """Return for how long the loop or the poller has been stuck. No server makes them late."""
        return time.monotonic() - min(self._expected_by, self._poller.expected_by)

    def start(self) -> None:
        agent = self._agent
        agent.sources.follow(agent.scanner.requests, self._metrics.count_source)
        if not agent.dry_run:
            folders.follow(agent.settings.state_path, is_state_file, self._on_state_change)
        for reconciler in agent.reconcilers:
            reconciler.start()
        agent.runner.start()
        spawn("scanner", self._run)

    def resync(self) -> None:
        self._poller.resync()

    def stop(self) -> None:
        self._agent.runner.stop()
        for reconciler in reversed(self._agent.reconcilers):
            reconciler.stop()
        self._agent.close()
        self._save_staged()

    def _run(self) -> None:
        self._scan(WHOLE_HOST)
        self._poller.start()
        while True:
            self._watch_fences()
            scope = self._wait()
            is_resync = self._poller.take_resync()
            if scope or is_resync:
                self._scan(scope or Scope())
            if is_resync:
                self._check_for_drift()

    def _wait(self) -> Scope | None:
        """Wait for an event or a timer, and return the scan that is called for, if any."""
        self._timer_at = math.inf  # A timer that another thread sets meanwhile must wake it.
        self._timer_at = self._next_timer()
        until_timer = max(self._timer_at - time.time(), 0) + _TIMER_SLACK
        # The timers go by the wall clock, which may be set while the loop waits.
        pause = min(until_timer, self._agent.settings.health.interval)
        self._expected_by = math.inf
        scope = self._agent.scanner.requests.take(pause)
        self._expected_by = time.monotonic()
        if time.time() < self._timer_at and (scope or pause < until_timer):
            return scope
        # The scanner itself adds the cards that the other timers are for.
        is_watch_due = self._effects.must_watch and time.time() >= self._watch_at
        watched = self._effects.fences if is_watch_due else ()
        return Scope.of([*watched, *(scope.functions if scope else ())])

    def _check_for_drift(self) -> None:
        self._publishing.check()
        self._agent.sources.resync()
        for reconciler in self._agent.reconcilers:
            reconciler.on_resync()

    def _scan(self, scope: Scope) -> None:
        began = time.monotonic() - self._poller.take_reading_seconds()
        self._annotation_used = self._agent.scanner.fence_annotation()
        try:
            with self._fences_first():
                self._agent.scanner.scan_for_loop(scope, self._on_new_fence)
        except AgentError as error:
            self._agent.scanner.current = None
            self._log.summary(str(error), logging.ERROR)
        except Exception:
            self._agent.scanner.current = None
            LOG.exception("Scanning the host failed unexpectedly")
        else:
            LOG.debug("Scanned the host")
            self._metrics.count_scan(time.monotonic() - began)

    def _on_new_fence(self, cards: Set[PciAddress]) -> None:
        if self._published:  # The last snapshot says which card each VF belongs to.
            self._publishing.prepare_for_fence(self._published, cards)

    @contextlib.contextmanager
    def _fences_first(self) -> Iterator[None]:
        """Wrap a scan. A new fence reaches Placement before the history and the status have it."""
        scanner = self._agent.scanner
        earlier = scanner.current
        self._publishing.hold_for_fence()
        try:
            yield
            latest = scanner.current
            if earlier and latest and latest.health.fenced - earlier.health.fenced:
                self._publishing.hold_for_fence()
                self._publishing.wait_for_fence()
            if earlier and latest and latest.health.gpus.keys() - earlier.health.gpus.keys():
                self._publishing.wait_for_new_card()
                self._save_staged()  # The history must not name a card that the state lacks.
            scanner.remember()
        finally:
            self._publishing.release()

    def _save_staged(self) -> None:
        store = self._agent.store
        if store.has_unsaved():
            with contextlib.suppress(AgentError), store.update(urgent=True):
                pass  # The next scan reports a failure.

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        earlier = self._published
        self._published = snapshot
        self._log.snapshot(snapshot)
        if earlier is None:
            self._publishing.start(self._agent.observed, self._metrics.count_pass)
        if snapshot != earlier:
            self._publishing.nudge()
        elif without_generations(snapshot.placement) != without_generations(earlier.placement):
            self._publishing.status_has_changed()
        for reconciler in self._agent.reconcilers:
            reconciler.on_snapshot(snapshot)
        self._metrics.count_sources(snapshot.host)
        if threading.current_thread().name != "scanner" and self._next_timer() < self._timer_at:
            # An operation's scan has set a timer that the loop must know.
            self._agent.scanner.requests.for_source("timers")

    def _on_hypervisor_change(self) -> None:
        if self._agent.scanner.fence_annotation() != self._annotation_used:
            self._publishing.hold_for_fence()
            self._agent.scanner.requests.for_source("annotation")

    def _on_state_change(self) -> None:
        """Scan if a command has changed the state. Most writes are the service's own."""
        scanner = self._agent.scanner
        with contextlib.suppress(AgentError), scanner.exclusively():
            stored = scanner.store.read()
            if (known := scanner.builder.stored) is None:
                return
            was_unknown = bool(scanner.current and Topic.FENCES in scanner.current.usage.unknown)
            is_unknown = bool(scanner.store.problem())
            if (stored.withdrawn, stored.lifecycle) != (known.withdrawn, known.lifecycle):
                scanner.requests.for_whole_host()
                self._publishing.check()
            elif stored.history != known.history or is_unknown != was_unknown:
                scanner.requests.for_whole_host()

    def _watch_fences(self) -> None:
        """Have Placement read again, if a fence needs that and it is time."""
        if not 0 < self._watch_at - time.time() <= _WATCH_SECONDS:
            self._watch_at = time.time() + _WATCH_SECONDS
            if self._effects.must_watch_tree:
                self._publishing.check_placement()

    @property
    def _effects(self) -> Effects:
        return self._agent.observed.effects.value or Effects()

    def _next_timer(self) -> float:
        """Return when a grace, a hold-down or another wait runs out, or a fence needs a scan."""
        snapshot = self._agent.scanner.current
        times = (
            *(snapshot.health.timers.values() if snapshot else ()),
            self._watch_at if self._effects.must_watch else None,
            self._agent.scanner.builder.save_at,
            *self._agent.scanner.builder.timers(),
        )
        return min(filter(None, times), default=math.inf)
