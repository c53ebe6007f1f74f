"""From a new GPU to its being visible in both the Hypervisor and Placement."""

import random
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from lab import hosts
from lab.bench.floor import PAUSE, Floor
from lab.bench.report import Figure, ms, percentile
from lab.cloud import Cloud, plug_and_time, running_cloud
from lab.waiting import until
from node_agent import threads
from node_agent.model.pci import PciId
from node_agent.model.provider import Provider
from node_agent.policy.catalogue import MODELS, NVIDIA
from node_agent.policy.inventories import inventory_of

ROUNDS = 20
_ADDRESS = "0000:e3:00.0"
_NEW_TO_CLOUD = "new to the whole cloud"
_TRAITS = ["CUSTOM_GPU_10DE_20F1", "CUSTOM_NVIDIA_A100_40GB"]
_CLASS = "CUSTOM_PCI_10DE_20F1"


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
        floor = Floor(cloud.enrol(folder / "floor", "floor", host.root))
        for case, ids in cases.items():
            # A fresh process, which knows nothing of the names that the last one created.
            with service.running():
                cloud.wait_until_synced("bench")
                time.sleep(2)
                times, bare, least = [], [], []
                for pci_id in ids:
                    card = host.add(_ADDRESS, str(pci_id), driver="vfio-pci", plugged=False)
                    # Uneven, so that some cards arrive while the agent is checking for drift.
                    time.sleep(pauses.uniform(0.3, 1.2))
                    arrival = plug_and_time(cloud, service, host, card)
                    times.append(arrival.both_seconds)
                    time.sleep(0.2)
                    new_names = case == _NEW_TO_CLOUD
                    bare.append(_bare_writes(cloud, root, new_names))
                    least.append(_least_work(cloud, floor, root, new_names))
                    host.remove(_ADDRESS)
                    service.announce_change()
                    service.json("forget", _ADDRESS)
                    until(lambda: not cloud.placement.find(f"bench_{_ADDRESS.upper()}"))
                yield from _figures(f"{case}, by {arrival.event}", times, bare, least)


def _figures(
    case: str, times: list[float], bare: list[float], least: list[float]
) -> Iterator[Figure]:
    median = statistics.median(times)
    bare_median = statistics.median(bare)
    floor = statistics.median(least) / bare_median
    yield Figure(
        f"new GPU, {case}: median, p95",
        f"{ms(median)}, {ms(percentile(times, 0.95))}; {median / bare_median:.2f}x",
        f"{ms(bare_median)}, {ms(percentile(bare, 0.95))} for the bare writes; "
        f"the floor is {floor:.2f}x",
        "<= 1.25x",
        median <= 1.25 * bare_median,
    )


def _status_writer(cloud: Cloud) -> Callable[[], object]:
    """Return a function that writes a new status of the same size as the agent's."""
    kubernetes = cloud.kubernetes
    status = kubernetes.hypervisor("bench")["status"]
    status["gpu"]["round"] = str(uuid.uuid4())
    body = {"apiVersion": f"{kubernetes.group}/v1", "kind": "Hypervisor", "status": status}
    return lambda: kubernetes.apply(kubernetes.path("bare") + "/status", body, "bench")


def _new_name() -> str:
    return f"CUSTOM_{uuid.uuid4().hex.upper()}"


def _least_work(cloud: Cloud, floor: Floor, root: str, new_names: bool) -> float:
    """Time reading the card, one save, and Placement's writes with the status beside them."""
    client = floor.placement
    write_status = _status_writer(cloud)
    child = str(uuid.uuid4())
    time.sleep(PAUSE)
    start = time.perf_counter()
    floor.read_card(_ADDRESS)
    floor.save()
    status_write = threads.spawn("status", write_status)
    if new_names:
        client.create_trait(_new_name())
        client.create_trait(_new_name())
        client.create_resource_class(_new_name())
    provider = client.set_traits(client.create(Provider(child, child, root)), _TRAITS)
    client.set_inventories(provider, {_CLASS: inventory_of(1, 0)})
    status_write.join()
    elapsed = time.perf_counter() - start
    client.delete(provider)
    return elapsed


def _bare_writes(cloud: Cloud, root: str, new_names: bool) -> float:
    """A provider, its traits, its inventory and a status of the same size, one after another."""
    placement = cloud.placement
    write_status = _status_writer(cloud)
    child = str(uuid.uuid4())
    provider = {"uuid": child, "name": child, "parent_provider_uuid": root}
    parts = {"traits": _TRAITS, "inventories": {_CLASS: {"total": 1}}}
    start = time.perf_counter()
    write_status()
    for kind in ("traits", "traits", "resource_classes") if new_names else ():
        placement.call("PUT", f"/{kind}/{_new_name()}")
    placement.call("POST", "/resource_providers", provider)
    for generation, (part, value) in enumerate(parts.items()):
        document = {"resource_provider_generation": generation, part: value}
        placement.call("PUT", f"/resource_providers/{child}/{part}", document)
    elapsed = time.perf_counter() - start
    placement.call("DELETE", f"/resource_providers/{child}")
    return elapsed
