"""Keeps looking at the host, on every event and interval, and tells its companions."""

import contextlib
import logging
import math
import random
import threading
import time
from dataclasses import replace
from typing import Protocol

from oslo_config import cfg

from node_agent.agent import survey, sync
from node_agent.agent.builder import SnapshotBuilder
from node_agent.agent.log import ServiceLog
from node_agent.agent.publishing import Publishing
from node_agent.agent.sources import Sensors
from node_agent.host import folders
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.snapshot import Snapshot
from node_agent.policy.describe import Json
from node_agent.policy.doctor import audit
from node_agent.policy.health import report
from node_agent.policy.health.annotation import Annotation
from node_agent.publish.metrics import Metrics
from node_agent.state.store import STATE_FILE
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_JITTER = 0.1
_STUCK_SECONDS = 30.0
_TIMER_SLACK = 0.01


class Companion(Protocol):
    """A part of the service that acts on each look, on a thread of its own."""

    def start(self) -> None: ...

    def after_look(self, snapshot: Snapshot, resync: bool) -> None: ...

    def stop(self) -> None: ...


class Watch:
    def __init__(self, conf: cfg.ConfigOpts, dry_run: bool) -> None:
        """Raises for whatever is wrong with the set-up. A server that is down is no such thing."""
        self.snapshot: Snapshot | None = None
        self.log = ServiceLog(dry_run)
        self.store = survey.open_store(conf, dry_run)
        self._conf = conf
        self._dry_run = dry_run
        self._trigger = Trigger()
        self._builder = SnapshotBuilder(conf, self.store)
        self._looking = threading.Lock()
        self._settling = audit.Settling()
        self._resync_asked = threading.Event()
        self._annotation_used: Annotation | None = None
        self._publishers = sync.make_publishers(conf, self.store, self.log.change, dry_run)
        self.observed = self._publishers.observed
        self.metrics = Metrics(self.observed, conf.placement.enabled)
        self.sensors = Sensors(conf, self.metrics, self._trigger.pull, dry_run)
        sync.set_withdrawn(self.store, False)
        self._publishing = Publishing(conf, self.store, self._publishers, self.metrics)
        self.companions: list[Companion] = [self._publishing]
        self.observed.hypervisor.subscribe(self._on_hypervisor_change)
        self.observed.fabric.subscribe(self._on_fabric_change)
        self._expected_by: float = time.monotonic() + conf.libvirt.timeout
        self._looked = threading.Condition()
        self._last_look_began = -math.inf

    @property
    def is_stuck(self) -> bool:
        return self.overdue() > _STUCK_SECONDS

    def overdue(self) -> float:
        """For how long the loop has failed to go round. No server can make it so."""
        return time.monotonic() - self._expected_by

    def start(self) -> None:
        self.sensors.start()
        if not self._dry_run:
            folders.follow(self._conf.state_path, STATE_FILE.__eq__, self._on_state_change)
        for companion in self.companions:
            companion.start()
        if self._conf.vfio.bind:
            from node_agent.features.vfio.boot import bind_all

            arguments = self._conf, self._dry_run
            threading.Thread(target=bind_all, args=arguments, name="vfio", daemon=True).start()
        spawn("scanner", self._run)

    def resync(self) -> None:
        self._resync_asked.set()
        self._trigger.pull()

    def look_now(self) -> Snapshot:
        asked = time.monotonic()
        self._trigger.pull()
        with self._looked:
            fresh = self._looked.wait_for(lambda: self._last_look_began >= asked, _STUCK_SECONDS)
        if fresh and (snapshot := self.snapshot):
            return snapshot
        raise Unreachable("NotReady", "The host cannot be read now", "See the agent's log.")

    def fences(self) -> list[Json]:
        health, effects = self.look_now().health, self.observed.effects.value
        return report.fences(
            health, effects.fences if effects else {}, self._conf.placement.enabled
        )

    def stop(self) -> None:
        for companion in reversed(self.companions):
            companion.stop()

    def _on_hypervisor_change(self) -> None:
        if self._publishers.fence_annotation != self._annotation_used:
            self._trigger.pull()

    def _on_fabric_change(self) -> None:
        view, snapshot = self.observed.fabric.value, self.snapshot
        if view and view.board.modules and not (snapshot and snapshot.host.board == view.board):
            self._trigger.pull()

    def _on_state_change(self) -> None:
        """Most writes are the service's own, and no reason to look."""
        with self._looking, contextlib.suppress(AgentError):
            now, last = self.store.read(), self._builder.state
            if last and (now.withdrawn, now.lifecycle) != (last.withdrawn, last.lifecycle):
                self._trigger.pull()
                self._publishing.check()
            elif last and now.history != last.history:
                self._trigger.pull()

    def _run(self) -> None:
        self._look(resync=False)
        self._clear_up_trials()
        # Hosts that start together would else resync together for a long time.
        due = self._next_resync(spread=0.9)
        while True:
            timer = self._seconds_to_timer()
            pause = min(due - time.monotonic(), timer, self._conf.health.interval)
            self._expected_by = time.monotonic() + pause
            pulled = self._trigger.wait(max(0, pause))
            resync = self._resync_asked.is_set() or time.monotonic() >= due
            if resync:
                self._resync_asked.clear()
                due = self._next_resync()
            if pulled or resync or pause >= timer or self.sensors.vitals_have_changed():
                self._look(resync)
            if resync:
                self.sensors.look_again()
                self._clear_up_trials()

    def _clear_up_trials(self) -> None:
        """On a thread of its own: the kernel, or an operation's turn, can keep it waiting."""

        def clear_up() -> None:
            with contextlib.suppress(AgentError):
                for change in sync.clear_up_trials(self._conf, self.store):
                    self.log.change(change)

        if self.snapshot and self.snapshot.lifecycle.test_mdevs and not self._dry_run:
            spawn("trials", clear_up)

    def _seconds_to_timer(self) -> float:
        """Until a grace or a hold-down runs out."""
        at = self.snapshot.health.next_change_at if self.snapshot else None
        return math.inf if at is None else max(at - time.time(), 0) + _TIMER_SLACK

    def _next_resync(self, spread: float = _JITTER) -> float:
        interval: float = self._conf.discovery.interval
        return time.monotonic() + interval * random.uniform(1 - spread, 1)

    def _look(self, resync: bool) -> None:
        began = time.monotonic()
        try:
            with self._looking:
                self._annotation_used = self._publishers.fence_annotation
                snapshot = self._builder.decide(self.sensors.read, self._annotation_used)
        except AgentError as error:
            self.snapshot = None
            self.log.summary(str(error), logging.ERROR)
        except Exception:
            self.snapshot = None
            LOG.exception("Looking at the host failed unexpectedly")
        else:
            settled = self._settling.filter(audit.past_grace(snapshot), time.monotonic())
            self.snapshot = snapshot = replace(snapshot, findings=settled)
            self.log.look(snapshot)
            for companion in self.companions:
                companion.after_look(snapshot, resync)
            self.metrics.count_look(snapshot, time.monotonic() - began)
        with self._looked:
            self._last_look_began = began
            self._looked.notify_all()
