"""Allocate, the extender on 1,000 nodes, and what the plugins cost in memory."""

import http.client
import json
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lab import hosts, meshes
from lab.agent import Agent
from lab.bench.fabric import seconds_in_fmpm
from lab.bench.report import Figure, ms, percentile, timed
from lab.fabric.boards import Hgx
from lab.node.scheduling import Extender
from lab.node.stand_in import StandInKubelet
from lab.processes import peak_mib
from lab.servers.kubernetes import Kubernetes
from lab.waiting import until
from node_agent.features.kubelet.model import TOPOLOGY_RESOURCE
from node_agent.features.kubelet.policy import topology

ROUNDS, NODES = 100, 1000
_ALLOCATE_GOAL, _EXTENDER_GOAL = 0.02, 0.1


def measure(folder: Path) -> Iterator[Figure]:
    yield from _plugins(folder)
    yield from _extender(folder)


def _plugins(folder: Path) -> Iterator[Figure]:
    host = hosts.add_switched_cards(hosts.empty_server(folder / "host"), "nvidia")
    card = hosts.add_a100(host, "0000:b1:00.0").name
    board = Hgx(host, folder / "board")
    agent = Agent(folder / "agent", "bench", host.root, None, None)
    agent.configure(libvirt={"enabled": False})
    with agent.running():
        until(lambda: agent.api.call("GET", "/readyz").status == 200)
        without, maps = peak_mib(agent.pid), Path(f"/proc/{agent.pid}/maps").read_text()
    with StandInKubelet(folder / "kubelet") as kubelet:
        options = {"plugins": "vfio,topology,fabric", "vfio_gpus": card, "interval": 2}
        agent.configure(
            kubelet=kubelet.settings | options, fabric=board.settings | {"interval": 30}
        )
        with agent.running():
            vfio = kubelet.plugin("gpu.c5c3.io/10de_20f1")
            linked = kubelet.plugin(TOPOLOGY_RESOURCE)
            halves = kubelet.plugin("nvidia.com/gpu-h200-4x")
            four = linked.prefer(4)

            def with_partition() -> float:
                before = seconds_in_fmpm(agent)
                seconds = timed(lambda: halves.allocate("partition-1"))
                seconds -= seconds_in_fmpm(agent) - before
                agent.api.call("DELETE", "/v1/fabric/partitions/1?force=true")
                return seconds

            empty = _p95(lambda: timed(vfio.options))
            for name, work in (
                ("vfio", lambda: timed(lambda: vfio.allocate(card))),
                ("topology, 4 GPUs", lambda: timed(lambda: linked.allocate(*four))),
                ("fabric, 4 GPUs, without fmpm", with_partition),
            ):
                p95 = _p95(work)
                baseline, goal = f"{ms(empty)} for an empty call", f"<= {ms(_ALLOCATE_GOAL)}"
                yield Figure(
                    f"Allocate p95: {name}", ms(p95), baseline, goal, p95 <= _ALLOCATE_GOAL
                )
            yield Figure(
                "memory, without cloud clients: plugins and fabric off",
                f"{without:.0f} MiB",
                f"{peak_mib(agent.pid):.0f} MiB with all on",
                "gRPC is not loaded",
                "cygrpc" not in maps,
            )


def _p95(work: Callable[[], float]) -> float:
    def paced() -> float:
        time.sleep(0.06)
        return work()

    return percentile([paced() for _ in range(ROUNDS)], 0.95)


def _extender(folder: Path) -> Iterator[Figure]:
    nodes = [_node(number) for number in range(NODES)]
    pod = {"spec": {"containers": [{"resources": {"limits": {TOPOLOGY_RESOURCE: "2"}}}]}}
    names = {"NodeNames": [each["metadata"]["name"] for each in nodes]}
    with Kubernetes(folder / "kubernetes") as cluster:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda node: cluster.call("POST", "/api/v1/nodes", node), nodes))
        whole = {"Nodes": cluster.get("/api/v1/nodes")}
        with Extender(folder / "extender", cluster.admin_kubeconfig) as extender:
            for title, given in (("by name", names), ("as whole Nodes", whole)):
                body = json.dumps({"Pod": pod, **given}).encode()
                yield _scoring(title, extender.port, body)


def _scoring(title: str, port: int, body: bytes) -> Figure:
    def ask(verb: str) -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("POST", f"/{verb}", body)
        return connection.getresponse().read()

    if len({each["Score"] for each in json.loads(ask("prioritize"))}) < 3:
        raise RuntimeError("the extender tells no nodes apart")
    scoring, filtering, parsing = (
        percentile([timed(work) for _ in range(21)], 0.5)
        for work in (lambda: ask("prioritize"), lambda: ask("filter"), lambda: json.loads(body))
    )
    return Figure(
        f"extender: {NODES:,} nodes {title}",
        f"{ms(scoring)} to score, {ms(filtering)} to filter",
        f"{ms(parsing)} to parse {len(body) >> 10:,} KiB",
        f"<= {ms(_EXTENDER_GOAL)} to score",
        scoring <= _EXTENDER_GOAL,
    )


def _node(number: int) -> Any:
    """Each has links and free GPUs of its own."""
    chance = random.Random(number)
    scores = tuple(map(tuple, chance.choice((meshes.pcie_tree, meshes.nvlink_mesh))(8, chance)))
    free = tuple(sorted(chance.sample(range(8), chance.randint(0, 8))))
    best, loss = topology.summarise(scores, free)
    gpus = [f"0000:{0x10 * n:02x}:00.0" for n in range(1, 9)]
    annotation = {
        "version": 1,
        "gpus": gpus,
        "links": [" ".join(["NODE"] * 8)] * 8,
        "free": [gpus[each] for each in free],
        "bestScores": best,
        "singleLoss": loss,
    }
    images = [
        {"names": [f"example.org/image-{n}@sha256:{n:064x}"], "sizeBytes": n} for n in range(30)
    ]
    metadata = {
        "name": f"node-{number}",
        "annotations": {TOPOLOGY_RESOURCE: json.dumps(annotation)},
    }
    return {"metadata": metadata, "status": {"images": images}}
