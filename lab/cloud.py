"""Both servers together, and watching a change arrive in them."""

import contextlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import agent
from lab.agent import Agent
from lab.servers.kubernetes import Kubernetes
from lab.servers.placement import Placement
from lab.sysfs import Sysfs
from lab.waiting import new_lines, until


@dataclass(frozen=True)
class Cloud:
    kubernetes: Kubernetes
    placement: Placement

    def enrol(self, folder: Path, name: str, sysroot: Path, owner: str = "agent") -> Agent:
        self.kubernetes.create_hypervisor(name)
        enrolled = Agent(folder, name, sysroot, self.kubernetes, self.placement)
        enrolled.configure(placement={"owner": owner})
        return enrolled

    def conditions(self, name: str) -> dict[str, dict[str, str]]:
        status = self.kubernetes.hypervisor(name).get("status", {})
        return {each["type"]: each for each in status.get("conditions", ())}

    def gpu(self, name: str, address: str) -> Any:
        """Its entry in status.gpuDevices, or an empty one."""
        listed = self.kubernetes.hypervisor(name).get("status", {}).get("gpuDevices", ())
        return next((each for each in listed if each["pciAddress"] == address), {})

    def fences(self, name: str) -> dict[str, Any]:
        details = self.kubernetes.hypervisor(name).get("status", {}).get("gpu", {})
        return {each["pciAddress"]: each for each in details.get("fences", ())}

    def events(self, name: str) -> list[Any]:
        selector = f"involvedObject.name={name}"
        return list(self.kubernetes.get("/api/v1/events", fieldSelector=selector)["items"])

    def wait_until_synced(self, name: str) -> None:
        until(lambda: self.conditions(name).get("GPUPlacementSynced", {}).get("status") == "True")

    def writes(self) -> int:
        return len(self.kubernetes.agent_writes()) + len(self.placement.agent_writes())


@dataclass(frozen=True)
class Arrival:
    event: str
    hypervisor_seconds: float
    both_seconds: float


@contextlib.contextmanager
def running_cloud(folder: Path) -> Iterator[Cloud]:
    with Kubernetes(folder / "kubernetes") as kubernetes, Placement(folder / "placement") as server:
        kubernetes.install(agent.output("generate", "crd"))
        yield Cloud(kubernetes, server)


def plug_and_time(cloud: Cloud, service: Agent, host: Sysfs, card: Path) -> Arrival:
    """From plugging in a passthrough card until both servers show it.

    Polling would take the servers' time from the agent. So the Hypervisor is watched, and the
    clock stops when Placement's access log shows that it has answered the provider's last write.
    """
    kubernetes, placement = cloud.kubernetes, cloud.placement
    version = kubernetes.hypervisor(service.name)["metadata"]["resourceVersion"]
    selector = f"metadata.name={service.name}"
    params = {"watch": "true", "resourceVersion": version, "fieldSelector": selector}
    url = kubernetes.url + kubernetes.path()
    with (
        kubernetes.http.get(url, params=params, stream=True, timeout=30) as watch,
        new_lines(placement.folder / "access.log") as requests,
    ):
        start = time.perf_counter()
        host.plug(card)
        event = service.announce_change(card.name)
        for line in watch.iter_lines(chunk_size=None):
            devices = json.loads(line)["object"]["status"]["gpuDevices"]
            if any(device["pciAddress"] == card.name for device in devices):
                break
        in_hypervisor = time.perf_counter() - start
        written = (line.split()[1] for line in requests if line.startswith("PUT"))
        path = next(path for path in written if "inventories" in path)
        in_both = time.perf_counter() - start
        inventories = placement.get(path)["inventories"]
    if not inventories or inventories != placement.inventories(
        f"{service.name}_{card.name.upper()}"
    ):
        raise RuntimeError(f"{card.name} did not reach Placement")
    return Arrival(event, in_hypervisor, in_both)
