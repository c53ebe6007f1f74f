"""Polls the kubelet for which pod has which device, since it cannot announce a change."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Source
from node_agent.agent.scan_requests import ScanRequests
from node_agent.conf.settings import Settings
from node_agent.features.kubelet import checkpoint
from node_agent.features.kubelet.model import TOPOLOGY, VFIO, KubeletRules, PodDevices, PodReading
from node_agent.features.kubelet.policy import assignment, pods, unlisted
from node_agent.features.kubelet.settings import KubeletOptions, directory, pod_resources_socket
from node_agent.model.errors import AgentError
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Contribution
from node_agent.threads import spawn

_ADMISSION_SECONDS = 0.1
"""The kubelet lists a device only after Allocate has answered."""
_REWRITE_SECONDS = 10.0
"""How often a checkpoint is renewed while it has a pod that the kubelet does not list."""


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
        self._directory = directory(agent.settings)
        self.rewrite_checkpoint: Callable[[], None] | None = None
        """Has the kubelet write its checkpoint anew. Only a running plugin can do that."""
        self._rewrite_at = -math.inf
        self._is_followed = False
        self._listing = PodReading()
        self._recorded: tuple[PodDevices, ...] = ()
        self._sightings: dict[str, unlisted.Sighting] = {}
        self._unlisted: tuple[PodDevices, ...] = ()
        self._latest: PodReading | None = None
        self._asking = threading.Lock()
        self._allocated = threading.Event()

    def follow(self, requests: ScanRequests) -> None:
        self._is_followed = True
        self.read_anew()
        spawn("pods", lambda: self._poll(requests))

    def expect_change(self) -> None:
        """Ask again soon, since a device has just been given out."""
        self._allocated.set()

    def read_anew(self) -> None:
        if self._socket is None:
            return
        with self._asking:  # An older answer must not overwrite a newer one.
            problem = None
            # The checkpoint comes first, so that a pod that is admitted meanwhile has its name.
            try:
                self._recorded = self._read_checkpoint(self._socket)
            except AgentError as error:
                problem = str(error)
            try:
                from node_agent.features.kubelet.client import calls

                self._listing = calls.read_pods(self._socket)
            except AgentError as error:
                problem = str(error)
            else:
                self._sightings = unlisted.sightings(self._recorded, self._listing, self._sightings)
            self._unlisted = tuple(unlisted.devices(self._recorded, self._listing, self._sightings))
            devices = tuple(sorted((*self._listing.devices, *self._unlisted)))
            self._latest = replace(self._listing, devices=devices, problem=problem)

    def read(self) -> PodReading | None:
        return self._latest

    def contribute(self, snapshot: Snapshot) -> Contribution:
        owners = assignment.claims(snapshot, rules(self._agent.settings))
        return replace(pods.contribution(snapshot), owners=tuple(owners))

    def _read_checkpoint(self, socket: str) -> tuple[PodDevices, ...]:
        recorded = checkpoint.read(self._directory) if self._directory else ()
        if recorded and not self._is_followed:
            # A command cannot have the file renewed, but a deleted pod has lost its folder.
            with contextlib.suppress(OSError):
                uids = os.listdir(os.path.join(os.path.dirname(os.path.dirname(socket)), "pods"))
                return tuple(each for each in recorded if each.name in uids)
        return recorded

    def _poll(self, requests: ScanRequests) -> None:
        while True:
            if self._allocated.wait(self._agent.settings.of(KubeletOptions).interval):
                self._allocated.clear()
                time.sleep(_ADMISSION_SECONDS)
            earlier = self._latest
            self.read_anew()
            if self._latest != earlier:
                requests.for_source("pods")
            # Listing has made the kubelet forget the pods that have ended, but only in its memory.
            may_be_stale = self._unlisted or any(s.has_ended for s in self._sightings.values())
            if may_be_stale and self.rewrite_checkpoint and time.monotonic() >= self._rewrite_at:
                self._rewrite_at = time.monotonic() + _REWRITE_SECONDS
                self.rewrite_checkpoint()
