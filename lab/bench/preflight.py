"""A drain of 64 guests among 1,000 and 10,000 hosts, and `doctor --all`."""

import copy
import json
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import fleets, guests, hosts
from lab.agent import Agent, settings_of
from lab.bench.report import Figure, ms, timed
from lab.cloud import Cloud, running_cloud
from lab.fleets import Json
from lab.processes import peak_mib
from node_agent.cmd import remote
from node_agent.features.fleet import reader
from node_agent.features.fleet.preflight import plan
from node_agent.objects import list_file
from node_agent.objects.source import Objects

GUESTS = 64
SIZES = (1000, 10000)
_TYPES = ("nvidia-745", "nvidia-746")
_SOURCE = "source"


def measure(folder: Path) -> Iterator[Figure]:
    with running_cloud(folder) as cloud:
        host = hosts.mixed_server(folder / "host")
        service = cloud.enrol(folder / "agent", "bench", host.root)
        service.configure(libvirt={"uri": guests.driver_uri(folder / "libvirt.xml", [])})
        service.json("sync")
        documents = _fleet(cloud.kubernetes.hypervisor("bench"))
        from_file, from_server, stored = [], [], 0
        for size in SIZES:
            path = folder / "fleet.json"
            path.write_text(json.dumps({"items": documents[: size + 1]}))
            from_file.append(_from_file(path))
            _store(cloud, documents[stored : size + 1])
            stored = size + 1
            with service.running():
                cloud.wait_until_synced("bench")

                def ask() -> None:
                    if not service.api.call("POST", "/v1/preflight", {"host": _SOURCE}).json[
                        "evictable"
                    ]:
                        raise RuntimeError("the drain found no plan")

                from_server.append(_in_turns(ask, lambda: _bare_list(cloud)))
                peak = peak_mib(service.pid)
            if size == SIZES[0]:
                yield _doctor_all(cloud, service)
    yield from _figures("a file", from_file, "json.loads")
    yield from _figures("kube-apiserver", from_server, "listing alone")
    name = f"preflight, {SIZES[-1]:,} hosts: the service's peak"
    megabytes = len(json.dumps(documents)) / 2**20
    yield Figure(name, f"{peak:.0f} MiB", f"{megabytes:.0f} MiB of JSON", "< 128 MiB", peak < 128)


def _doctor_all(cloud: Cloud, service: Agent) -> Figure:
    settings = settings_of(service.config)
    audit, bare = _in_turns(
        lambda: remote.all_findings(Objects(settings)), lambda: _bare_list(cloud)
    )
    name, measured = f"doctor --all, {SIZES[0]:,} hosts", f"{ms(audit)}, {audit / bare:.2f}x"
    return Figure(name, measured, f"{ms(bare)} for listing alone", "<= 1.5x", audit <= 1.5 * bare)


def _figures(source: str, times: list[tuple[float, float]], floor: str) -> Iterator[Figure]:
    for size, (measured, bare) in zip(SIZES, times, strict=False):
        name, ratio = f"preflight from {source}, {size:,} hosts", measured / bare
        goal, met = ("<= 1.2x", ratio <= 1.2) if source != "a file" else ("none", True)
        yield Figure(name, f"{ms(measured)}, {ratio:.2f}x", f"{ms(bare)} for {floor}", goal, met)


def _from_file(path: Path) -> tuple[float, float]:
    def work() -> None:
        fleet = reader.parse(list_file.read(str(path)), _SOURCE.__eq__)
        if not plan([_SOURCE], fleet).evictable:
            raise RuntimeError("the drain found no plan")

    return _in_turns(work, lambda: json.loads(path.read_bytes()))


def _fleet(template: Json) -> list[Json]:
    """Each has all the fields of a real agent's object. Few GPUs are free."""
    chance = random.Random(0)

    def instances(count: int) -> Iterator[Json]:
        for index in range(count):
            devices = chance.choice(
                ([], [], ["whole"], ["whole"] * 2, *([each] for each in _TYPES))
            )
            size = chance.choice((2, 4, 8, 16))
            made = fleets.guest(f"instance-{index:08x}", *devices, vcpus=size, memory=size * 4096)
            yield made | {"id": guests.guest_id(made["name"])}

    made = [fleets.hypervisor(_SOURCE, guests=list(instances(GUESTS)))]
    for index in range(SIZES[-1]):
        cards = [fleets.whole_card(int(chance.random() < 0.15)) for _ in range(2)]
        cards.append(fleets.vgpu_card({chance.choice(_TYPES): int(chance.random() < 0.1) * 2}))
        capacity = chance.randrange(64), chance.randrange(256) * 1024
        qemu = chance.choice(("8.2.2", "7.2.0"))
        made.append(
            fleets.hypervisor(f"hv{index}", cards, list(instances(8)), capacity=capacity, qemu=qemu)
        )
    for each in made:
        real = copy.copy(template["status"])
        each["status"] = real | each["status"] | {"gpu": real["gpu"] | each["status"]["gpu"]}
    return made


def _store(cloud: Cloud, documents: list[Json]) -> None:
    kubernetes = cloud.kubernetes

    def store(document: Json) -> None:
        name, version = document["metadata"]["name"], {"apiVersion": f"{kubernetes.group}/v1"}
        kubernetes.create_hypervisor(name)
        body = version | {"kind": "Hypervisor", "status": document["status"]}
        kubernetes.apply(kubernetes.path(name) + "/status", body, "node-agent")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store, documents))


def _bare_list(cloud: Cloud) -> None:
    kubernetes, token = cloud.kubernetes, None
    while token != "":
        params = {"limit": "50", "continue": token or ""}
        token = kubernetes.get(kubernetes.path(), **params)["metadata"].get("continue", "")


def _in_turns(work: Callable[[], object], bare: Callable[[], object]) -> tuple[float, float]:
    times = [(timed(work), timed(bare)) for _ in range(5)]
    return statistics.median(t[0] for t in times), statistics.median(t[1] for t in times)
