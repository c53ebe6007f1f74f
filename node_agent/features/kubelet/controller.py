"""Runs the device plugins in the service, and gives the agent the annotations' publisher."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.features.fabric import api as fabric_api
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.kubelet.model import TOPOLOGY, PodReading
from node_agent.features.kubelet.settings import KubeletOptions, directory
from node_agent.features.kubelet.source import PodSource
from node_agent.model.snapshot import Snapshot
from node_agent.publish.publisher import Publisher

if TYPE_CHECKING:
    from node_agent.features.kubelet.plugins import Plugins


class KubeletController(Reconciler):
    """Starts and stops the plugins. It imports gRPC only then, so commands and dry runs do not."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._plugins: Plugins | None = None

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
        self._plugins.start()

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
