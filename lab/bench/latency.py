"""From a new GPU to its being visible in both the Hypervisor and Placement."""

import random
import statistics
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from lab import hosts
from lab.bench.report import Figure, ms, percentile
from lab.cloud import Cloud, plug_and_time, running_cloud
from lab.waiting import until
from node_agent.model.pci import PciId
from node_agent.policy.catalogue import MODELS, NVIDIA

ROUNDS = 20
_ADDRESS = "0000:e3:00.0"
_NEW_TO_CLOUD = "new to the whole cloud"


def measure(folder: Path) -> Iterator[Figure]:
    host = hosts.mixed_server(folder / "host")
    on_host = ("A2", "A100 40GB")
    unseen = [
        each for each, name in MODELS.items() if each.vendor == NVIDIA and name not in on_host
    ]
    unseen = list({MODELS[each]: each for each in unseen}.values())[:ROUNDS]
    cases = {
        "a model that the host has": [PciId(NVIDIA, "20f1")] * ROUNDS,
        _NEW_TO_CLOUD: unseen,
        "new to the host": unseen,
    }
    pauses = random.Random(0)
    with running_cloud(folder) as cloud:
        service = cloud.enrol(folder / "agent", "bench", host.root)
        cloud.kubernetes.create_hypervisor("bare")
        root = cloud.placement.create("bare")
        for case, ids in cases.items():
            # A fresh process, which knows nothing of the names that the last one created.
            with service.running():
                cloud.wait_until_synced("bench")
                time.sleep(2)
                times, bare = [], []
                for pci_id in ids:
                    card = host.add(_ADDRESS, str(pci_id), driver="vfio-pci", plugged=False)
                    # Uneven, so that some cards arrive while the agent is checking for drift.
                    time.sleep(pauses.uniform(0.3, 1.2))
                    arrival = plug_and_time(cloud, service, host, card)
                    times.append(arrival.both_seconds)
                    time.sleep(0.2)
                    bare.append(_bare_writes(cloud, root, new_names=case == _NEW_TO_CLOUD))
                    host.remove(_ADDRESS)
                    service.announce_change()
                    service.json("forget", _ADDRESS)
                    until(lambda: not cloud.placement.find(f"bench_{_ADDRESS.upper()}"))
                yield from _figures(f"{case}, by {arrival.event}", times, bare)


def _figures(case: str, times: list[float], bare: list[float]) -> Iterator[Figure]:
    median, floor = statistics.median(times), statistics.median(bare)
    yield Figure(
        f"new GPU, {case}: median, p95",
        f"{ms(median)}, {ms(percentile(times, 0.95))}; {median / floor:.2f}x",
        f"{ms(floor)}, {ms(percentile(bare, 0.95))} for the bare writes",
        "<= 1.25x",
        median <= 1.25 * floor,
    )


def _bare_writes(cloud: Cloud, root: str, new_names: bool) -> float:
    """A provider, its traits, its inventory and a status of the same size, one after another."""
    kubernetes, placement = cloud.kubernetes, cloud.placement
    status = kubernetes.hypervisor("bench")["status"]
    child = str(uuid.uuid4())
    status["gpu"]["round"] = child
    body = {"apiVersion": f"{kubernetes.group}/v1", "kind": "Hypervisor", "status": status}
    provider = {"uuid": child, "name": child, "parent_provider_uuid": root}
    parts = {
        "traits": ["CUSTOM_GPU_10DE_20F1", "CUSTOM_NVIDIA_A100_40GB"],
        "inventories": {"CUSTOM_PCI_10DE_20F1": {"total": 1}},
    }
    start = time.perf_counter()
    kubernetes.apply(kubernetes.path("bare") + "/status", body, "bench")
    for kind in ("traits", "traits", "resource_classes") if new_names else ():
        placement.call("PUT", f"/{kind}/CUSTOM_{uuid.uuid4().hex.upper()}")
    placement.call("POST", "/resource_providers", provider)
    for generation, (part, value) in enumerate(parts.items()):
        document = {"resource_provider_generation": generation, part: value}
        placement.call("PUT", f"/resource_providers/{child}/{part}", document)
    elapsed = time.perf_counter() - start
    placement.call("DELETE", f"/resource_providers/{child}")
    return elapsed
