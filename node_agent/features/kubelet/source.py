"""Asks the kubelet which pod has which device. It has no way to announce a change."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from node_agent.model.errors import AgentError
from node_agent.model.pods import PodReading
from node_agent.threads import spawn

_ADMISSION_SECONDS = 0.1
"""The kubelet lists a device only after Allocate has answered."""


def read(socket: str, last: PodReading | None = None) -> PodReading:
    try:
        from node_agent.features.kubelet.client import calls

        return calls.read_pods(socket)
    except AgentError as error:
        return replace(last or PodReading(), problem=str(error))


class PodWatcher:
    def __init__(
        self, socket: str, interval: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self.latest = read(socket)
        self._socket = socket
        self._interval = interval
        self._wake = wake
        self._allocated = threading.Event()

    def start(self) -> None:
        spawn("pods", self._run)

    def expect_change(self) -> None:
        self._allocated.set()

    def _run(self) -> None:
        while True:
            if self._allocated.wait(self._interval()):
                self._allocated.clear()
                time.sleep(_ADMISSION_SECONDS)
            earlier, self.latest = self.latest, read(self._socket, self.latest)
            if self.latest != earlier:
                self._wake()
