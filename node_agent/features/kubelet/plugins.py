"""Keeps every resource served and registered, as resources appear and the kubelet restarts."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from node_agent.features.kubelet.allocator import DeviceAllocator
from node_agent.features.kubelet.client import calls
from node_agent.features.kubelet.endpoint import Endpoint
from node_agent.host import folders
from node_agent.model.errors import AgentError
from node_agent.model.text import sentence
from node_agent.publish.metrics import Metrics
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_WATCH_SECONDS = 5.0
"""A kubelet that has accepted a registration starts to watch within this time."""


class Plugins(Collector):
    """The endpoints of all resources, the thread that registers them, and their metric."""

    def __init__(self, directory: str, allocator: DeviceAllocator, metrics: Metrics) -> None:
        self._directory = directory
        self.allocator = allocator
        self._metrics = metrics
        self._trigger = Trigger()
        self._lock = threading.Lock()
        self._registering = threading.Lock()
        self._tried: frozenset[str] = frozenset()
        self._stopping = False
        self._endpoints: dict[str, Endpoint] = {}
        self._registered: dict[str, tuple[str | None, float]] = {}
        """For each resource, the run of the kubelet that it was registered with, and when."""
        self._logged: set[str] = set()
        allocator.resources.subscribe(self._on_resources)
        metrics.registry.register(self)

    def start(self) -> None:
        folders.follow(
            self._directory, lambda name: name.endswith(".sock"), self._trigger.pull, sockets=True
        )
        # A kubelet admits pods some 50 ms after it makes this socket: too soon for the debounce.
        folders.follow(self._directory, calls.REGISTRY.__eq__, self._on_kubelet, sockets=True)
        spawn("plugins", self._run)

    @property
    def has_tried_all(self) -> bool:
        """Whether every resource has had its socket made, or has failed to."""
        return self._tried.issuperset(self.allocator.resources.value or ())

    def check(self) -> None:
        self._trigger.pull()

    def rewrite_checkpoint(self) -> None:
        """Have the kubelet write its checkpoint, as it does whenever it gets a list of devices."""
        if watched := [each for each in list(self._endpoints.values()) if each.watchers]:
            watched[0].send_again()

    def stop(self) -> None:
        """Stop serving. Pods keep their devices, but new pods get none until the agent is back."""
        with self._lock:
            self._stopping = True
            for endpoint in self._endpoints.values():
                endpoint.stop()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["resource", "health"]
        devices = GaugeMetricFamily("node_agent_kubelet_devices", "Offered devices.", labels=labels)
        for name, resource in (self.allocator.resources.value or {}).items():
            healthy = Counter(unit.problem is None for unit in resource.units.values())
            devices.add_metric([name, "Healthy"], healthy[True])
            devices.add_metric([name, "Unhealthy"], healthy[False])
        yield devices

    def _on_resources(self) -> None:
        for endpoint in list(self._endpoints.values()):
            endpoint.notify()
        self._trigger.pull()

    def _on_kubelet(self) -> None:
        self._serve_and_register_all()

    def _serve_and_register_all(self) -> set[str]:
        """Return the problems. The resources that pods have come first, since those pods wait."""
        with self._registering:
            held = {each.resource for each in self.allocator.pod_devices}
            names = sorted(self.allocator.resources.value or (), key=lambda name: name not in held)
            problems, run = set[str](), self._kubelet_run()
            for name in names:
                if problem := self._serve_and_register(name):
                    problems.add(problem)
                if self._kubelet_run() != run:
                    return problems  # The event for the new socket starts again from the first.
            self._tried = frozenset(names)
            return problems

    def _kubelet_run(self) -> str | None:
        return calls.socket_identity(os.path.join(self._directory, calls.REGISTRY))

    def _run(self) -> None:
        pause = None
        while True:
            self._trigger.wait(pause)
            resources = self.allocator.resources.value or {}
            problems = self._serve_and_register_all()
            self._metrics.count_source("kubelet", not problems)
            unwatched = not all(each.watchers for each in list(self._endpoints.values()))
            pause = _RETRY_SECONDS if problems or unwatched else None
            # Overlapping partitions are normal and are not logged. `fabric list` shows them.
            problems |= {
                sentence(f"{unit.id} of {name} is Unhealthy: {unit.problem}")
                for name, resource in resources.items()
                for unit in resource.units.values()
                if unit.problem and not unit.blocked_by_fabric
            }
            for problem in sorted(problems - self._logged):
                LOG.warning("kubelet: %s", problem)
            self._logged = problems

    def _serve_and_register(self, name: str) -> str | None:
        """Serve and register a resource if it needs that. Return the problem, or None."""
        with self._lock:
            if self._stopping:
                return None
            if name not in self._endpoints:
                self._endpoints[name] = Endpoint(
                    name, self._directory, self.allocator, self._trigger.pull
                )
            endpoint = self._endpoints[name]
            try:
                if not endpoint.is_served:
                    self._registered.pop(name, None)
                    endpoint.start()
            except AgentError as error:
                return str(error)
        run = self._kubelet_run()
        known, at = self._registered.get(name, ("", 0.0))
        if known == run and (endpoint.watchers or time.monotonic() < at + _WATCH_SECONDS):
            return None
        try:
            calls.register(self._directory, endpoint.name, name, endpoint.options)
        except AgentError as error:
            return str(error)
        self._registered[name] = run, time.monotonic()
        LOG.log(logging.DEBUG if known == run else logging.INFO, "kubelet: registered %s", name)
        return None
