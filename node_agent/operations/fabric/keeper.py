"""The service's part: asks Fabric Manager at intervals, and tends the partitions."""

import logging
import threading
import time
from dataclasses import replace

from oslo_config import cfg

from node_agent.clients.fmpm import Fmpm
from node_agent.host import folders
from node_agent.model.errors import AgentError, Unreachable
from node_agent.model.fabric import Snapshot
from node_agent.model.intent import Intent
from node_agent.model.outcome import Report, Verdict
from node_agent.model.trigger import Trigger
from node_agent.operations import survey
from node_agent.operations.fabric import upkeep
from node_agent.operations.fabric.manager import Manager, program
from node_agent.operations.fabric.orders import Orders
from node_agent.policy.fabric import facts as fabric_facts
from node_agent.policy.fabric import report as fabric_report
from node_agent.policy.fabric.facts import Facts
from node_agent.publish.fabric_metrics import FabricMetrics
from node_agent.publish.metrics import Metrics
from node_agent.publish.publisher import Latest
from node_agent.state.fabric import LEDGER_FILE, FabricFiles

LOG = logging.getLogger(__name__)

_TROUBLED_SECONDS = 2.0
"""A Fabric Manager that comes back is deaf to guests until it has its list."""


class Keeper:
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        snapshot: Latest[Snapshot],
        metrics: Metrics,
        report: Report,
        dry_run: bool,
    ) -> None:
        self._conf = conf
        self._snapshot = snapshot
        self._metrics = metrics
        self._trigger = Trigger()
        self._files = FabricFiles(conf.state_path)
        self._seen: tuple[Intent, Facts] | None = None
        self._last_verdict: Verdict | None = None
        self._dry_run = dry_run
        self.report = report
        own = FabricMetrics(metrics.registry, self._files, self._standing)
        client = Fmpm(program(conf), conf.fabric.address, conf.fabric.timeout, own.count_call)
        self.manager = Manager(conf, dry_run, client, on_snapshot=snapshot.set)
        self.orders = Orders(conf, self.manager, self.facts)

    def start(self) -> None:
        if not self._dry_run:
            folders.follow(self._conf.state_path, LEDGER_FILE.__eq__, self._on_ledger_change)
        threading.Thread(target=self._run, name="fabric", daemon=True).start()

    def after_look(self, intent: Intent, resync: bool) -> None:
        earlier, self._seen = self._seen, (intent, fabric_facts.of(intent))
        if earlier is None or earlier[1] != self._seen[1]:
            self._trigger.pull()

    def stop(self) -> None:
        """Partitions stay as they are, and a change that is cut short is settled next time."""

    def facts(self, anew: bool = False) -> Facts:
        if self._seen is None:
            raise Unreachable("NotReady", "The host has not been read yet", "Try again.")
        intent, facts = self._seen
        if not anew:
            return facts
        began = time.time()
        host = survey.with_holders(self._conf, intent.host)
        if snapshot := self._snapshot.value:
            host = replace(host, board=snapshot.board)
        return replace(fabric_facts.of(replace(intent, host=host)), read_at=began)

    def _standing(self) -> tuple[Snapshot, Facts] | None:
        snapshot, seen = self._snapshot.value, self._seen
        return (snapshot, seen[1]) if snapshot and seen else None

    def _on_ledger_change(self) -> None:
        """Most writes are the service's own, and it knows of those."""
        snapshot = self._snapshot.value
        try:
            is_news = snapshot is None or self._files.ledger().claims != snapshot.claims
        except AgentError:
            is_news = True
        if is_news:
            self._trigger.pull()

    def _run(self) -> None:
        pause = None
        while True:
            self._trigger.wait(pause)
            pause = min(_TROUBLED_SECONDS, self._conf.fabric.interval)
            try:
                pause = self._tend(self.facts())
            except AgentError as error:
                self._conclude(Verdict.from_error(error), reachable=False)
            except Exception:
                LOG.exception("Tending the NVSwitch partitions failed unexpectedly")
            else:
                assert self._snapshot.value
                self._conclude(fabric_report.verdict(self._snapshot.value), reachable=True)

    def _tend(self, facts: Facts) -> float:
        """Returns the seconds until the next time."""
        with self.manager.turn(facts, self.report) as session:
            session.connect()
            upkeep.tend(session)  # Its failures are in the claims.
            judge = session.judge
        if judge.wants_reading(session.claims):
            return self._tend(self.facts(anew=True))
        times = (judge.due_at(claim) for claim in session.claims.values())
        waits = [at - judge.now for at in times if at is not None and at > judge.now]
        return float(min([self._conf.fabric.interval, *waits]))

    def _conclude(self, verdict: Verdict, reachable: bool) -> None:
        self._metrics.count_source("fabric_manager", reachable)
        if verdict != self._last_verdict:
            level = logging.INFO if verdict.reason == "Ready" else logging.WARNING
            LOG.log(level, "fabric: %s", verdict.message)
        self._last_verdict = verdict
