"""The fabric's metrics. The counts come from the ledger, so they include libvirt's hook."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from node_agent.features.fabric.model import DURATION_BUCKETS, FabricView, Ledger, PartitionState
from node_agent.features.fabric.policy import offer, report
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.state import FabricFiles
from node_agent.model.errors import AgentError

_NAME = "node_agent_fabric"


class FabricMetrics(Collector):
    """A Prometheus collector for the partitions and for the runs of fmpm."""

    def __init__(
        self,
        registry: CollectorRegistry,
        files: FabricFiles,
        latest: Callable[[], tuple[FabricView, Facts] | None],
    ) -> None:
        self._files = files
        self._latest = latest
        self._calls = Histogram(
            f"{_NAME}_fmpm_duration_seconds",
            "The service's runs of fmpm.",
            ["flag", "status"],
            buckets=DURATION_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    def count_call(self, flag: str, ok: bool, seconds: float) -> None:
        self._calls.labels(flag, "success" if ok else "failure").observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if latest := self._latest():
            yield from _board_metrics(*latest)
            with contextlib.suppress(AgentError):
                yield from _ledger_metrics(self._files.ledger())


def _board_metrics(view: FabricView, facts: Facts) -> Iterator[Metric]:
    devices = GaugeMetricFamily(f"{_NAME}_devices", "The board's GPUs.", labels=["state"])
    gpus = report.gpu_states(view, facts)
    for state in (*map(str, PartitionState), "Unhealthy"):
        devices.add_metric([state], gpus[state])
    partitions = GaugeMetricFamily(f"{_NAME}_partitions", "Partitions.", labels=["size", "state"])
    offered = GaugeMetricFamily(
        f"{_NAME}_partitions_offered", "Partitions that are free and healthy.", labels=["size"]
    )
    table = view.board.table
    states = Counter((len(table[each]), offer.state_of(view, each)) for each in table)
    free = Counter(len(table[each]) for each in offer.free(view, facts))
    for size in view.board.sizes:
        offered.add_metric([str(size)], 0 if view.problem else free[size])
        for each in PartitionState:
            partitions.add_metric([str(size), each.value], states[size, each])
    yield from (devices, partitions, offered)


def _ledger_metrics(ledger: Ledger) -> Iterator[Metric]:
    operations = CounterMetricFamily(
        f"{_NAME}_partition_operations",
        "Activations, deactivations and active lists since the boot.",
        labels=["operation", "size", "status"],
    )
    for key, count in ledger.operations.items():
        operations.add_metric(key.split(), count)
    durations = HistogramMetricFamily(
        f"{_NAME}_allocation_duration_seconds", "Activating a partition.", labels=["size"]
    )
    for size, (*counts, total) in ledger.durations.items():
        buckets = zip(
            map(floatToGoString, DURATION_BUCKETS), itertools.accumulate(counts), strict=True
        )
        durations.add_metric([str(size)], list(buckets), total)
    yield from (operations, durations)
