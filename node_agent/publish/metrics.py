"""Prometheus metrics. The GPU metrics are computed from the latest snapshot at each scrape."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from node_agent import __version__
from node_agent.model.gpu import Health
from node_agent.model.host import Host
from node_agent.model.lifecycle import Decommission
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.model.virt import LibvirtStatus
from node_agent.policy import reuse
from node_agent.policy.capacity import available_instances
from node_agent.publish.publisher import ObservedState

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_ADDRESS = "pci_address"


class _Outcomes:
    """The success and failure metrics of either the sources or the publishers."""

    def __init__(self, registry: CollectorRegistry, kind: str, attempt: str) -> None:
        name = f"node_agent_{kind}"
        self._up = Gauge(
            f"{name}_up", f"Whether its last {attempt} worked.", [kind], registry=registry
        )
        self._errors = Counter(
            f"{name}_errors", f"Each {attempt} that failed.", [kind], registry=registry
        )
        self._last_success = Gauge(
            f"{name}_last_success_timestamp_seconds",
            f"When a {attempt} last worked; 0 if none has.",
            [kind],
            registry=registry,
        )

    def count(self, name: str, ok: bool) -> None:
        self._up.labels(name).set(ok)
        self._errors.labels(name).inc(0 if ok else 1)  # Adding 0 creates the series.
        last_success = self._last_success.labels(name)
        if ok:
            last_success.set(time.time())


class Metrics(Collector):
    """The agent's Prometheus registry, and the collector of its GPU metrics."""

    def __init__(self, snapshot: Callable[[], Snapshot | None], observed: ObservedState) -> None:
        self._snapshot = snapshot
        self.registry = registry = CollectorRegistry()
        self._observed = observed
        self._sources = _Outcomes(registry, "source", "read")
        self._publishers = _Outcomes(registry, "publisher", "pass")
        self._scans = Histogram(
            "node_agent_scan_duration_seconds",
            "Time to scan the host and build a snapshot.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._syncs = Histogram(
            "node_agent_sync_duration_seconds",
            "Time of one pass of a publisher.",
            ["publisher"],
            buckets=_SECONDS,
            registry=registry,
        )
        build = Gauge(
            "node_agent_build_info", "The agent's version.", ["version"], registry=registry
        )
        build.labels(__version__).set(1)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_source(self, name: str, ok: bool) -> None:
        self._sources.count(name, ok)

    def count_sources(self, host: Host) -> None:
        """Count the sources that every scan reads. One that is disabled has no series."""
        self.count_source("sysfs", host.sysfs_problem is None)
        if host.libvirt.status is not LibvirtStatus.OFF:
            self.count_source("libvirt", host.libvirt.is_current)
        if not host.nova.absent:
            self.count_source("nova_conf", host.nova.obstacle is None)
        if host.signals.log:
            self.count_source("kernel_log", host.signals.log.problem is None)

    def count_scan(self, seconds: float) -> None:
        self._scans.observe(seconds)

    def count_pass(self, publisher: str, ok: bool, seconds: float) -> None:
        self._publishers.count(publisher, ok)
        self._syncs.labels(publisher).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        if snapshot := self._snapshot():
            yield from _inventory(snapshot)
            yield from _vendor_vgpus(snapshot)
            yield from _whereabouts(snapshot)
            yield from self._health(snapshot)
            yield _cleaning(snapshot)
            findings = _gauge("findings", "Doctor's findings.", "code", "severity")
            found = (*snapshot.findings, *(self._observed.tree_findings.value or ()))
            for code, count in Tally(each.code for each in found).items():
                findings.add_metric([code.name, code.severity.value], count)
            yield findings

    def _health(self, snapshot: Snapshot) -> Iterator[GaugeMetricFamily]:
        health = _gauge("gpu_health", "1 for the GPU's present health.", _ADDRESS, "health")
        fault = _gauge("gpu_fault", "A faulty GPU's worst fault.", _ADDRESS, "health", "reason")
        fenced = _gauge("gpu_fenced", "Whether the GPU is fenced.", _ADDRESS)
        effective = _gauge(
            "gpu_fence_effective", "Whether the GPU's fence keeps it out of scheduling.", _ADDRESS
        )
        for address, gpu in snapshot.health.gpus.items():
            for level in Health:
                health.add_metric([str(address), level.value], gpu.health is level)
            if gpu.reason and gpu.health is not Health.UNKNOWN:
                fault.add_metric([str(address), gpu.health.value, gpu.reason], 1)
            fenced.add_metric([str(address)], gpu.fence_holds)
            if gpu.fence and snapshot.lifecycle.decommission is not Decommission.DONE:
                effective.add_metric([str(address)], gpu.fence_holds)
        yield from (health, fault, fenced, effective)


def _inventory(snapshot: Snapshot) -> Iterator[GaugeMetricFamily]:
    host = snapshot.host
    count = _gauge("gpus", "GPUs on the PCI bus.")
    count.add_metric([], len(host.gpus))
    labels = ("vendor", "model", "vendor_id", "product_id", "driver", "numa_node")
    info = _gauge("gpu_info", "What each GPU is.", _ADDRESS, *labels)
    mdevs = _gauge("gpu_mdevs", "mdevs that exist.", _ADDRESS, "type")
    free = _gauge("gpu_mdevs_available", "mdevs that the card can still create.", _ADDRESS, "type")
    for gpu in host.gpus:
        address, numa = str(gpu.address), "" if gpu.numa_node is None else str(gpu.numa_node)
        identity = (gpu.vendor, gpu.model, gpu.id.vendor, gpu.id.product)
        info.add_metric([address, *identity, gpu.driver or "", numa], 1)
        for kind in gpu.mdev_types:
            mdevs.add_metric([address, kind.name], gpu.count_mdevs(kind.name))
            if (available := available_instances(gpu, kind)) is not None:
                free.add_metric([address, kind.name], available)
    yield from (count, info, mdevs, free)


def _vendor_vgpus(snapshot: Snapshot) -> Iterator[GaugeMetricFamily]:
    """Yield the capacity of cards under NVIDIA's vendor VFIO framework, which have no mdevs."""
    labels = (_ADDRESS, "type", "name")
    total = _gauge("gpu_vgpus", "VFs that carry a vendor VFIO type.", *labels)
    free = _gauge("gpu_vgpus_free", "Those of them that nobody holds.", *labels)
    for gpu in snapshot.host.gpus:
        by_type: dict[int, list[PciAddress]] = {}
        for function in gpu.functions:
            if function.vendor_vfio and function.vendor_vfio.current:
                by_type.setdefault(function.vendor_vfio.current, []).append(function.address)
        held = [holding for holding in snapshot.usage.holdings if holding.card == gpu.address]
        taken = {holding.function for holding in held}
        # An allocation does not say which of the card's VFs it will get.
        promised = sum(holding.function is None for holding in held)
        for number, functions in by_type.items():
            name = snapshot.health.gpus[gpu.address].type_names.get(str(number), "")
            values = [str(gpu.address), str(number), name]
            total.add_metric(values, len(functions))
            if snapshot.host.libvirt.is_current:
                idle = 0 if any(h.whole for h in held) else len(set(functions) - taken) - promised
                free.add_metric(values, max(0, idle))
    yield from (total, free)


def _whereabouts(snapshot: Snapshot) -> Iterator[GaugeMetricFamily]:
    """Yield each card's slot and guests. One that has vanished keeps both."""
    guests = _gauge("gpu_guests", "Guests that hold the GPU or a part of it.", _ADDRESS)
    text = "The GPU's slot and its guests' instance ids, for the text of an alert."
    location = _gauge("gpu_location_info", text, _ADDRESS, "slot", "instances")
    for address, gpu in snapshot.health.gpus.items():
        held = snapshot.usage.guests_on(address)
        if snapshot.host.libvirt.is_current:
            guests.add_metric([str(address)], len(held))
        # Only a card in trouble names them, since each new value of a label is a new series.
        in_trouble = gpu.fence or gpu.next_step
        instances = listed((each.id for each in held), 32) if in_trouble else ""
        location.add_metric([str(address), gpu.slot or "", instances], 1)
    yield from (guests, location)


def _cleaning(snapshot: Snapshot) -> GaugeMetricFamily:
    text = "1 for a GPU that waits to be cleaned, or whose cleaning has failed."
    gauge = _gauge("gpu_cleaning", text, _ADDRESS, "state")
    for address, use in reuse.awaiting(snapshot).items():
        gauge.add_metric([str(address), use.stage.value], 1)
    return gauge


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"node_agent_{name}", text, labels=labels)
