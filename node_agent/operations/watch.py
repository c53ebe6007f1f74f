"""Keeps looking at the host, on every event and interval, and feeds the publishers."""

import logging
import random
import threading
import time
from dataclasses import replace

from oslo_config import cfg

from node_agent.host import uevents
from node_agent.host.libvirt.watcher import LibvirtWatcher
from node_agent.host.scan import scan
from node_agent.host.sysroot import open_sysroot
from node_agent.model.errors import AgentError
from node_agent.model.host import Host
from node_agent.model.intent import Intent
from node_agent.model.outcome import Change
from node_agent.model.trigger import Trigger
from node_agent.model.virt import LibvirtReading
from node_agent.operations import survey, sync
from node_agent.operations.finding_log import FindingLog
from node_agent.policy.doctor import audit
from node_agent.policy.status import discovery_verdict
from node_agent.publish.worker import Worker

LOG = logging.getLogger(__name__)

_JITTER = 0.1
_STOP_GRACE_SECONDS = 2.0


class Watch:
    def __init__(self, conf: cfg.ConfigOpts, dry_run: bool) -> None:
        """Raises for whatever is wrong with the set-up. A server that is down is no such thing."""
        self._conf = conf
        self._dry_run = dry_run
        self._root = open_sysroot(conf.discovery.sysroot)
        self._surroundings = survey.Surroundings(conf, self._root)
        self._host = Host(scan(self._root, survey.gpu_rules(conf)))
        self._settling = audit.Settling()
        self._host_findings = FindingLog()
        self._store = survey.open_store(conf, dry_run)
        self._trigger = Trigger()
        self._resync_asked = threading.Event()
        self._last_summary = ""
        self._foretold: set[Change] = set()
        publishers = sync.make_publishers(conf, self._store, self._log_change, dry_run)
        sync.set_withdrawn(self._store, False)
        self._workers = self._make_workers(publishers)
        self._libvirt = None
        if uris := survey.libvirt_uris(conf):
            self._libvirt = LibvirtWatcher(
                uris, lambda: survey.gpu_rules(conf), conf.libvirt.timeout, self._trigger.pull
            )

    def start(self) -> None:
        # Listening comes before the first look, so that nothing falls between them.
        uevents.listen(self._trigger.pull)
        if self._libvirt:
            self._libvirt.start()
        for worker in self._workers:
            worker.start()
        threading.Thread(target=self._run, name="scanner", daemon=True).start()

    def resync(self) -> None:
        self._resync_asked.set()
        self._trigger.pull()

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop(_STOP_GRACE_SECONDS)

    def _make_workers(self, publishers: sync.Publishers) -> list[Worker]:
        workers = {
            publisher: Worker(
                publisher,
                is_withdrawn=lambda: self._store.read().withdrawn,
                interval=lambda: self._conf.discovery.interval,
            )
            for publisher in publishers
        }
        exchange, tree_findings = publishers.exchange, FindingLog()
        exchange.tree_findings.subscribe(
            lambda: tree_findings.update(exchange.tree_findings.value or ())
        )
        if publishers.hypervisor and publishers.placement:
            exchange.hypervisor.subscribe(workers[publishers.placement].nudge)
            for news in (exchange.trait_names, exchange.tree_findings, exchange.placement):
                news.subscribe(workers[publishers.hypervisor].nudge)
        return list(workers.values())

    def _run(self) -> None:
        self._look(resync=False)
        due = self._next_resync()
        while True:
            self._trigger.wait(max(0, due - time.monotonic()))
            resync = self._resync_asked.is_set() or time.monotonic() >= due
            if resync:
                self._resync_asked.clear()
                due = self._next_resync()
            self._look(resync)
            if resync and self._libvirt:
                self._libvirt.look_again()

    def _next_resync(self) -> float:
        interval: float = self._conf.discovery.interval
        return time.monotonic() + interval * random.uniform(1 - _JITTER, 1)

    def _look(self, resync: bool) -> None:
        try:
            intent = survey.decide(self._conf, self._read_host(), self._store)
        except AgentError as error:
            self._log_once(str(error), logging.ERROR)
        except Exception:
            LOG.exception("Looking at the host failed unexpectedly")
        else:
            settled = self._settling.filter(intent.findings, time.monotonic())
            intent = replace(intent, findings=settled)
            for worker in self._workers:
                worker.submit(intent, resync)
            self._log_look(intent)

    def _read_host(self) -> Host:
        reading = self._libvirt.latest() if self._libvirt else LibvirtReading()
        try:
            hardware = scan(self._root, survey.gpu_rules(self._conf))
        except AgentError as error:
            return replace(self._host, libvirt=reading, sysfs_problem=str(error))
        self._host = self._surroundings.around(Host(hardware, reading))
        return self._host

    def _log_look(self, intent: Intent) -> None:
        LOG.debug("Scanned the host")
        verdict = discovery_verdict(intent)
        clean = verdict.reason == "Discovered"
        self._log_once(f"Found {verdict.message}", logging.INFO if clean else logging.WARNING)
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
