"""Keeps looking at the host, on every event and interval, and feeds the publishers."""

import contextlib
import logging
import math
import random
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from oslo_config import cfg

from node_agent.host import folders
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.intent import Intent
from node_agent.model.outcome import Change
from node_agent.model.trigger import Trigger
from node_agent.operations import survey, sync
from node_agent.operations.decide import Decider
from node_agent.operations.finding_log import FindingLog
from node_agent.operations.health_log import HealthLog
from node_agent.operations.sensors import Sensors
from node_agent.policy.describe import Json
from node_agent.policy.doctor import audit
from node_agent.policy.health import report
from node_agent.policy.health.annotation import Annotation
from node_agent.policy.status import discovery_verdict
from node_agent.publish.metrics import Metrics
from node_agent.publish.publisher import Publisher
from node_agent.publish.worker import Worker
from node_agent.state.store import STATE_FILE

if TYPE_CHECKING:
    from node_agent.operations.controller import Controller

LOG = logging.getLogger(__name__)

_JITTER = 0.1
_STUCK_SECONDS = 30.0
_TIMER_SLACK = 0.01
_STOP_GRACE_SECONDS = 2.0


class Watch:
    def __init__(self, conf: cfg.ConfigOpts, dry_run: bool) -> None:
        """Raises for whatever is wrong with the set-up. A server that is down is no such thing."""
        self._conf = conf
        self._dry_run = dry_run
        self._trigger = Trigger()
        self._store = survey.open_store(conf, dry_run)
        self._decider = Decider(conf, self._store)
        self._looking = threading.Lock()
        self._settling = audit.Settling()
        self._host_findings = FindingLog()
        self._health_log = HealthLog()
        self._resync_asked = threading.Event()
        self._last_summary = ""
        self._annotation_used: Annotation | None = None
        self._foretold: set[Change] = set()
        self._publishers = sync.make_publishers(conf, self._store, self._log_change, dry_run)
        self.metrics = Metrics(self._publishers.exchange, conf.placement.enabled)
        self._sensors = Sensors(conf, self.metrics, self._trigger.pull, dry_run)
        sync.set_withdrawn(self._store, False)
        self._workers = self._make_workers(self._publishers)
        self._expected_by: float = time.monotonic() + conf.libvirt.timeout
        self._looked = threading.Condition()
        self._last_look_began = -math.inf
        self._controller: Controller | None = None
        self.intent: Intent | None = None
        if conf.kubernetes.enabled and conf.lifecycle.enabled and not dry_run:
            from node_agent.operations import controller

            exchange = self._publishers.exchange
            self._controller = controller.Controller(
                conf, self._store, exchange, lambda: self.intent
            )

    @property
    def is_stuck(self) -> bool:
        return self.overdue() > _STUCK_SECONDS

    def overdue(self) -> float:
        """For how long the loop has failed to go round. No server can make it so."""
        return time.monotonic() - self._expected_by

    def start(self) -> None:
        self._sensors.start()
        if not self._dry_run:
            folders.follow(self._conf.state_path, STATE_FILE.__eq__, self._on_state_change)
        for worker in self._workers.values():
            worker.start()
        if hypervisor := self._publishers.hypervisor:
            hypervisor.follow(self._workers[hypervisor].check)
        if self._controller:
            self._controller.start()
        if self._conf.vfio.bind:
            from node_agent.operations.boot_bindings import bind_all

            arguments = self._conf, self._dry_run
            threading.Thread(target=bind_all, args=arguments, name="vfio", daemon=True).start()
        threading.Thread(target=self._run, name="scanner", daemon=True).start()

    def resync(self) -> None:
        self._resync_asked.set()
        self._trigger.pull()

    def look_now(self) -> Intent:
        asked = time.monotonic()
        self._trigger.pull()
        with self._looked:
            fresh = self._looked.wait_for(lambda: self._last_look_began >= asked, _STUCK_SECONDS)
        if fresh and (intent := self.intent):
            return intent
        raise Unreachable("NotReady", "The host cannot be read now", "See the agent's log.")

    def fences(self) -> list[Json]:
        health, effects = self.look_now().health, self._publishers.exchange.effects.value
        return report.fences(
            health, effects.fences if effects else {}, self._conf.placement.enabled
        )

    def stop(self) -> None:
        if self._controller:
            self._controller.stop()
        for worker in self._workers.values():
            worker.stop(_STOP_GRACE_SECONDS)

    def _make_workers(self, publishers: sync.Publishers) -> dict[Publisher, Worker]:
        workers = {
            publisher: Worker(
                publisher,
                is_withdrawn=lambda: self._store.read().withdrawn,
                interval=lambda: self._conf.discovery.interval,
                count_pass=self.metrics.count_pass,
            )
            for publisher in publishers
        }
        exchange, tree_findings = publishers.exchange, FindingLog()
        exchange.tree_findings.subscribe(
            lambda: tree_findings.update(exchange.tree_findings.value or ())
        )
        exchange.hypervisor.subscribe(self._on_hypervisor_change)
        if publishers.hypervisor and publishers.placement:
            exchange.hypervisor.subscribe(workers[publishers.placement].nudge)
            for news in (
                exchange.trait_names,
                exchange.tree_findings,
                exchange.effects,
                exchange.placement,
            ):
                news.subscribe(workers[publishers.hypervisor].nudge)
        if publishers.hypervisor:
            exchange.koordinator.subscribe(workers[publishers.hypervisor].nudge)
        return workers

    def _on_hypervisor_change(self) -> None:
        if self._publishers.fence_annotation != self._annotation_used:
            self._trigger.pull()

    def _on_state_change(self) -> None:
        """Most writes are the service's own, and no reason to look."""
        with self._looking, contextlib.suppress(AgentError):
            now, last = self._store.read(), self._decider.state
            if last and (now.withdrawn, now.lifecycle) != (last.withdrawn, last.lifecycle):
                self._trigger.pull()
                for worker in self._workers.values():
                    worker.check()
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
            if pulled or resync or pause >= timer or self._sensors.vitals_have_changed():
                self._look(resync)
            if resync:
                self._sensors.look_again()
                self._clear_up_trials()

    def _clear_up_trials(self) -> None:
        """On a thread of its own: the kernel, or an operation's turn, can keep it waiting."""

        def clear_up() -> None:
            with contextlib.suppress(AgentError):
                for change in sync.clear_up_trials(self._conf, self._store):
                    self._log_change(change)

        if self.intent and self.intent.lifecycle.test_mdevs and not self._dry_run:
            threading.Thread(target=clear_up, name="trials", daemon=True).start()

    def _seconds_to_timer(self) -> float:
        """Until a grace or a hold-down runs out."""
        at = self.intent.health.next_change_at if self.intent else None
        return math.inf if at is None else max(at - time.time(), 0) + _TIMER_SLACK

    def _next_resync(self, spread: float = _JITTER) -> float:
        interval: float = self._conf.discovery.interval
        return time.monotonic() + interval * random.uniform(1 - spread, 1)

    def _look(self, resync: bool) -> None:
        began = time.monotonic()
        try:
            with self._looking:
                self._annotation_used = self._publishers.fence_annotation
                intent = self._decider.decide(self._sensors.read, self._annotation_used)
        except AgentError as error:
            self.intent = None
            self._log_once(str(error), logging.ERROR)
        except Exception:
            self.intent = None
            LOG.exception("Looking at the host failed unexpectedly")
        else:
            settled = self._settling.filter(audit.past_grace(intent), time.monotonic())
            self.intent = intent = replace(intent, findings=settled)
            self._log_look(intent)
            for worker in self._workers.values():
                worker.submit(intent, resync)
            self.metrics.count_look(intent, time.monotonic() - began)
            if self._controller:
                self._controller.after_look(resync)
        with self._looked:
            self._last_look_began = began
            self._looked.notify_all()

    def _log_look(self, intent: Intent) -> None:
        LOG.debug("Scanned the host")
        verdict = discovery_verdict(intent)
        clean = verdict.reason == "Discovered"
        self._log_once(f"Found {verdict.message}", logging.INFO if clean else logging.WARNING)
        self._health_log.update(intent.health)
        self._host_findings.update(intent.findings)

    def _log_once(self, summary: str, level: int) -> None:
        if summary != self._last_summary:
            LOG.log(level, "%s", summary)
        self._last_summary = summary

    def _log_change(self, change: Change) -> None:
        if not self._dry_run:
            LOG.info("%s", change)
        elif change not in self._foretold:  # Every resync finds the same to do again.
            self._foretold.add(change)
            LOG.info("Dry run, would write to %s", change)
