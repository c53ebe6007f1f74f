"""The service's part: asks Fabric Manager at intervals, and tends the partitions."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent import survey
from node_agent.features.fabric import hook, upkeep
from node_agent.features.fabric.fmpm import Fmpm
from node_agent.features.fabric.manager import Manager, program
from node_agent.features.fabric.metrics import FabricMetrics
from node_agent.features.fabric.model import FabricView
from node_agent.features.fabric.partitions import Partitions
from node_agent.features.fabric.policy import facts as fabric_facts
from node_agent.features.fabric.policy import report as fabric_report
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Session
from node_agent.features.fabric.state import LEDGER_FILE, FabricFiles
from node_agent.host import folders
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.outcome import Report, Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.virt import Guest
from node_agent.publish.metrics import Metrics
from node_agent.threads import Latest, Trigger

LOG = logging.getLogger(__name__)

_TROUBLED_SECONDS = 2.0
"""A Fabric Manager that comes back is deaf to guests until it has its list."""


class FabricController:
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        view: Latest[FabricView],
        metrics: Metrics,
        report: Report,
        dry_run: bool,
    ) -> None:
        self._conf = conf
        self._view = view
        self._metrics = metrics
        self._trigger = Trigger()
        self._thread = threading.Thread(target=self._run, name="fabric", daemon=True)
        self._timing = threading.Lock()
        self._due = math.inf
        self._seen: tuple[Snapshot, Facts] | None = None
        self._last_verdict: Verdict | None = None
        self._dry_run = dry_run
        self.report = report
        own = FabricMetrics(metrics.registry, FabricFiles(conf.state_path), self._standing)
        client = Fmpm(program(conf), conf.fabric.address, conf.fabric.timeout, own.count_call)
        self.manager = Manager(conf, dry_run, client, after_turn=self._after_turn)
        self.orders = Partitions(conf, self.manager, self.facts)

    def start(self) -> None:
        if not self._dry_run:
            folders.follow(self._conf.state_path, LEDGER_FILE.__eq__, self._trigger.pull)
        self._thread.start()

    def after_look(self, snapshot: Snapshot, resync: bool) -> None:
        earlier, self._seen = self._seen, (snapshot, fabric_facts.of(snapshot))
        if resync or earlier is None or earlier[1] != self._seen[1]:
            self._expect([0])
            self._trigger.pull()

    def stop(self) -> None:
        """Partitions stay as they are, and a change that is cut short is settled next time."""

    def facts(self, anew: bool = False) -> Facts:
        snapshot, facts = self._latest()
        if not anew:
            return facts
        began = time.time()
        host = survey.with_holders(self._conf, snapshot.host)
        if view := self._view.value:
            host = replace(host, board=view.board)
        return replace(fabric_facts.of(replace(snapshot, host=host)), read_at=began)

    def run_hook(self, operation: str, guest: Guest) -> None:
        if facts := hook.concerns(self._latest()[0].host, guest):
            hook.STEPS[operation](self.manager, facts, guest, self.report)

    def _latest(self) -> tuple[Snapshot, Facts]:
        if self._seen is None:
            raise Unreachable("NotReady", "The host has not been read yet", "Try again.")
        return self._seen

    def _standing(self) -> tuple[FabricView, Facts] | None:
        view, seen = self._view.value, self._seen
        return (view, seen[1]) if view and seen else None

    def _after_turn(self, session: Session) -> None:
        """The API's and the kubelet's turns too, which may call for something sooner."""
        view, last = session.view, self._view.value
        is_own = threading.current_thread() is self._thread
        if last and not is_own:
            # A hook knows no holders, and may not even have asked Fabric Manager.
            asked = view.listing or view.problem
            view = replace(view if asked else last, claims=view.claims, notes=last.notes)
        self._view.set(view)
        if session.listing and not is_own:
            now = session.reconciler.now
            self._expect(max(at - now, 0) for at in _times(session))
            self._trigger.pull()

    def _expect(self, waits: Iterable[float]) -> None:
        with self._timing:
            self._due = min([self._due, *(time.monotonic() + each for each in waits)])

    def _is_due(self) -> bool:
        """Most writes to the ledger are the service's own, and no news."""
        if time.monotonic() >= self._due:
            return True
        claims, view = self.manager.recorded_claims(), self._view.value
        return not self._dry_run and (view is None or claims != view.claims)

    def _run(self) -> None:
        while True:
            pause = self._due - time.monotonic()
            self._trigger.wait(None if pause == math.inf else max(pause, 0))
            try:
                if self._seen and self._is_due():
                    self._due = math.inf
                    self._tend(self.facts())
                    verdict = fabric_report.verdict(self._view.wait(), self.facts())
                    self._conclude(verdict, reachable=True)
                continue
            except AgentError as error:
                self._conclude(Verdict.from_error(error), reachable=False)
            except Exception:
                LOG.exception("Tending the NVSwitch partitions failed unexpectedly")
            self._expect([min(_TROUBLED_SECONDS, self._conf.fabric.interval)])

    def _tend(self, facts: Facts) -> None:
        with self.manager.turn(facts, self.report) as session:
            session.connect()
            upkeep.tend(session)  # Its failures are in the claims.
        reconciler = session.reconciler
        if reconciler.wants_reading(session.claims):
            self._tend(self.facts(anew=True))
        else:
            # What is overdue waits for something else, such as a process to close a GPU.
            waits = (at - reconciler.now for at in _times(session) if at > reconciler.now)
            self._expect([self._conf.fabric.interval, *waits])

    def _conclude(self, verdict: Verdict, reachable: bool) -> None:
        self._metrics.count_source("fabric_manager", reachable)
        if verdict != self._last_verdict:
            level = logging.INFO if verdict.reason == "Ready" else logging.WARNING
            LOG.log(level, "fabric: %s", verdict.message)
        self._last_verdict = verdict


def _times(session: Session) -> list[float]:
    return list(filter(None, map(session.reconciler.due_at, session.claims.values())))
