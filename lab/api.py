"""A client of the agent's HTTP API, on its unix socket."""

import http.client
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class Answer:
    status: int
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)


class Api:
    def __init__(self, path: Path) -> None:
        self.path = path

    def connect(self) -> socket.socket:
        channel, folder = socket.socket(socket.AF_UNIX), os.open(self.path.parent, os.O_PATH)
        try:
            channel.settimeout(60)
            channel.connect(f"/proc/self/fd/{folder}/{self.path.name}")
        finally:
            os.close(folder)
        return channel

    def call(self, method: str, path: str, body: object = None) -> Answer:
        """Bytes are sent as they are."""
        connection = http.client.HTTPConnection("localhost")
        connection.sock = self.connect()
        try:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request(method, path, data, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            return Answer(reply.status, reply.read().decode())
        finally:
            connection.close()

    def metric(self, name: str, **labels: str) -> float | None:
        for family in text_string_to_metric_families(self.call("GET", "/metrics").text):
            for sample in family.samples:
                if sample.name == f"node_agent_{name}" and labels.items() <= sample.labels.items():
                    return sample.value
        return None
