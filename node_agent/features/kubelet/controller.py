"""Runs the device plugins in the service, and gives the agent the annotations' publisher."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.features.fabric import api as fabric_api
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.kubelet import offer
from node_agent.features.kubelet.model import TOPOLOGY, PodReading
from node_agent.features.kubelet.policy import startup
from node_agent.features.kubelet.settings import KubeletOptions, directory
from node_agent.features.kubelet.source import PodSource, rules
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.publish.publisher import Publisher

if TYPE_CHECKING:
    from node_agent.features.kubelet.plugins import Plugins

LOG = logging.getLogger(__name__)

_SERVERS_SECONDS = 3.0
"""How long the first offer waits for libvirt and Fabric Manager."""
_DEVICES_SECONDS = 20.0
"""How long after the start the kubelet is held back for devices that come late in a boot."""
_POLL_SECONDS = 0.01


class KubeletController(Reconciler):
    """Starts and stops the plugins. It imports gRPC only then, so commands and dry runs do not."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._plugins: Plugins | None = None
        self._started = 0.0

    def publishers(self) -> Sequence[Publisher]:
        settings = self._agent.settings
        options = settings.of(KubeletOptions)
        wanted = settings.kubernetes.enabled if options.annotate is None else options.annotate
        if not (wanted and TOPOLOGY in options.plugins):
            return ()
        from node_agent.features.kubelet.annotations import AnnotationPublisher

        return [AnnotationPublisher(self._agent)]

    def start(self) -> None:
        if self._agent.dry_run:
            return
        from node_agent.features.kubelet.allocator import DeviceAllocator
        from node_agent.features.kubelet.plugins import Plugins

        agent = self._agent
        fabric = fabric_api.controller(agent) if agent.settings.of(FabricOptions).enabled else None
        self._plugins = Plugins(
            str(directory(agent.settings)), DeviceAllocator(agent, fabric), agent.metrics
        )
        agent.part(PodSource).rewrite_checkpoint = self._plugins.rewrite_checkpoint
        self._started = time.monotonic()
        self._plugins.start()

    def wait_until_ready(self) -> None:
        """Wait until a kubelet that started now would find its pods' devices."""
        if (plugins := self._plugins) is None:
            return
        allocator, configured = plugins.allocator, rules(self._agent.settings)
        if not self._wait(lambda: allocator.is_complete, _SERVERS_SECONDS):
            try:
                allocator.offer_early(offer.snapshot_without_servers(self._agent.settings))
            except AgentError:  # The host cannot be read, which the scan reports.
                return

        def lacking() -> list[str]:
            reading = self._agent.part(PodSource).read()
            if reading is None or reading.kubelet:  # A kubelet that runs is waiting for nothing.
                return []
            offered = allocator.resources.value or {}
            return list(startup.lacking(offered, reading.devices, configured))

        self._wait(lambda: not lacking() and plugins.has_tried_all, _DEVICES_SECONDS)
        if missing := lacking():
            LOG.warning(
                "kubelet: These devices are absent or Unhealthy, so their pods may be rejected: %s",
                listed(missing, 16),
            )

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if pods := snapshot.host.reading(PodReading):
            self._agent.metrics.count_source("pod_resources", pods.problem is None)
        if self._plugins:
            self._plugins.allocator.on_snapshot(snapshot)

    def on_resync(self) -> None:
        if self._plugins:
            self._plugins.check()

    def stop(self) -> None:
        if self._plugins:
            self._plugins.stop()

    def _wait(self, is_done: Callable[[], bool], seconds_from_start: float) -> bool:
        while not (done := is_done()) and time.monotonic() < self._started + seconds_from_start:
            time.sleep(_POLL_SECONDS)
        return done
