"""The service's publishers, each on its own worker, and what one's news means to another."""

from oslo_config import cfg

from node_agent.agent import sync
from node_agent.agent.finding_log import FindingLog
from node_agent.model.snapshot import Snapshot
from node_agent.publish.metrics import Metrics
from node_agent.publish.worker import Worker
from node_agent.state.store import Store

_STOP_GRACE_SECONDS = 2.0


class Publishing:
    def __init__(
        self, conf: cfg.ConfigOpts, store: Store, publishers: sync.Publishers, metrics: Metrics
    ) -> None:
        self._publishers = publishers
        self._workers = {
            publisher: Worker(
                publisher,
                is_withdrawn=lambda: store.read().withdrawn,
                interval=lambda: conf.discovery.interval,
                count_pass=metrics.count_pass,
            )
            for publisher in publishers
        }
        observed, tree_findings = publishers.observed, FindingLog()
        observed.tree_findings.subscribe(
            lambda: tree_findings.update(observed.tree_findings.value or ())
        )
        if publishers.hypervisor and publishers.placement:
            observed.hypervisor.subscribe(self._workers[publishers.placement].nudge)
        if publishers.hypervisor:
            for news in (
                *(observed.trait_names, observed.tree_findings, observed.effects),
                *(observed.placement, observed.koordinator, observed.fabric),
            ):
                news.subscribe(self._workers[publishers.hypervisor].nudge)

    def start(self) -> None:
        for worker in self._workers.values():
            worker.start()
        if hypervisor := self._publishers.hypervisor:
            hypervisor.follow(self._workers[hypervisor].check)

    def after_look(self, snapshot: Snapshot, resync: bool) -> None:
        for worker in self._workers.values():
            worker.submit(snapshot, resync)

    def check(self) -> None:
        for worker in self._workers.values():
            worker.check()

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop(_STOP_GRACE_SECONDS)
