"""Polls the kubelet for which pod has which device, since it cannot announce a change."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.conf.settings import Settings
from node_agent.features.kubelet.model import TOPOLOGY, VFIO, KubeletRules, PodReading
from node_agent.features.kubelet.policy import assignment, pods
from node_agent.features.kubelet.settings import KubeletOptions, pod_resources_socket
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution
from node_agent.threads import spawn

_ADMISSION_SECONDS = 0.1
"""The kubelet lists a device only after Allocate has answered."""


def rules(settings: Settings) -> KubeletRules:
    options = settings.of(KubeletOptions)
    limits = {VFIO: options.vfio_gpus, TOPOLOGY: options.topology_gpus}
    return KubeletRules(
        plugins=frozenset(options.plugins),
        prefix=options.resource_prefix,
        names=dict(options.resource_names),
        gpus={plugin: frozenset(gpus) for plugin, gpus in limits.items() if gpus is not None},
        per_gpu=options.fabric_mode == "gpu",
    )


class PodSource(Source):
    """A source of the pods that hold GPUs, and of the GPUs that the plugins own."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._socket = pod_resources_socket(agent.settings)
        self._latest: PodReading | None = None
        self._asking = threading.Lock()
        self._allocated = threading.Event()

    def follow(self, wake: Callable[[], None]) -> None:
        self.read_anew()
        spawn("pods", lambda: self._poll(wake))

    def expect_change(self) -> None:
        """Ask again soon, since a device has just been given out."""
        self._allocated.set()

    def read_anew(self) -> None:
        if self._socket is None:
            return
        with self._asking:  # An older answer must not overwrite a newer one.
            try:
                from node_agent.features.kubelet.client import calls

                self._latest = calls.read_pods(self._socket)
            except AgentError as error:
                self._latest = replace(self._latest or PodReading(), problem=str(error))

    def read(self) -> PodReading | None:
        return self._latest

    def contribute(self, snapshot: Snapshot) -> Contribution:
        owners = assignment.claims(snapshot, rules(self._agent.settings))
        return replace(pods.contribution(snapshot), owners=tuple(owners))

    def _poll(self, wake: Callable[[], None]) -> None:
        while True:
            if self._allocated.wait(self._agent.settings.of(KubeletOptions).interval):
                self._allocated.clear()
                time.sleep(_ADMISSION_SECONDS)
            earlier = self._latest
            self.read_anew()
            if self._latest != earlier:
                wake()
