"""The strategies on one workload, and what the agent adds to fmpm's own time."""

import heapq
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from lab import guests, hosts
from lab.agent import Agent, in_process
from lab.bench.report import Figure, ms, percentile, timed
from lab.fabric.boards import MODELS, Hgx
from lab.waiting import until
from node_agent.features.fabric.model import Board, Strategy
from node_agent.features.fabric.policy import strategies
from node_agent.features.fabric.settings import FabricOptions
from node_agent.model.pci import PciAddress
from node_agent.model.topology import Topology
from node_agent.policy.topology import links

REQUESTS, ROUNDS = 20_000, 60
_WEIGHTS = {1: 40, 2: 30, 4: 20, 8: 9, 16: 1}
_LOAD = 0.7
_GOAL = 0.02


def measure(folder: Path) -> Iterator[Figure]:
    for model in MODELS:
        yield _strategies(folder / model, model)
    yield from _overhead(folder / "service")


def seconds_in_fmpm(agent: Agent) -> float:
    """From each run's start to its exit, in all."""
    lines = agent.api.call("GET", "/metrics").text.splitlines()
    return sum(float(each.split()[-1]) for each in lines if "_fmpm_duration_seconds_sum" in each)


def _set_up(folder: Path, model: str) -> tuple[Hgx, Agent]:
    hgx = Hgx(hosts.empty_server(folder / "host"), folder / "board", model)
    agent = Agent(folder / "agent", "bench", hgx.host.root, None, None)
    agent.configure(fabric=hgx.settings | {"interval": 30})
    agent.set_guests()
    return hgx, agent


def _strategies(folder: Path, model: str) -> Figure:
    hgx, agent = _set_up(folder, model)
    core = in_process(agent.config)
    topology, strategy = links.of(core.snapshot().host), core.settings.of(FabricOptions).strategy
    board = Board(
        {number: frozenset(modules) for number, modules in hgx.model.table.items()},
        {PciAddress.parse(address): module for module, address in hgx.addresses.items()},
    )
    refused = {each: _refused(each, board, topology) for each in Strategy}
    default = refused.pop(Strategy(strategy))
    return Figure(
        f"{model}: of {REQUESTS:,} requests, refused with enough GPUs free",
        f"{strategy} {default}",
        ", ".join(f"{name} {count}" for name, count in refused.items()),
        "the default is best",
        default <= min(refused.values()),
    )


def _refused(strategy: Strategy, board: Board, topology: Topology) -> int:
    """Arrivals and lifetimes are exponential, and the same for every strategy."""
    chance, now, refused = random.Random(1), 0.0, 0
    weights = [_WEIGHTS[size] for size in board.sizes]
    mean = sum(size * _WEIGHTS[size] for size in board.sizes) / sum(weights)
    running: list[tuple[float, int]] = []
    for size in chance.choices(board.sizes, weights, k=REQUESTS):
        now += chance.expovariate(_LOAD * len(board.modules) / mean)
        ends = now + chance.expovariate(1)
        while running and running[0][0] <= now:
            heapq.heappop(running)
        busy = {module for _, number in running for module in board.table[number]}
        free = [number for number, modules in board.table.items() if not modules & busy]
        if found := strategies.ranked(strategy, board, free, size, lambda: topology):
            heapq.heappush(running, (ends, found[0]))
        else:
            refused += len(board.modules) - len(busy) >= size
    return refused


def _overhead(folder: Path) -> Iterator[Figure]:
    hgx, agent = _set_up(folder, "a100")
    script, xml = agent.json("generate", "hook")["text"], guests.domain("g", *hgx.gpus(7))

    def hook(operation: str, guest: str = xml) -> None:
        command = ("sh", "-c", script, "hook", "g", operation, "begin", "-")
        subprocess.run(command, input=guest, text=True, check=True, capture_output=True)

    def through_api() -> None:
        agent.api.call("POST", "/v1/fabric/partitions", {"size": 4})

    with agent.running():
        until(lambda: agent.api.metric("source_up", source="fabric_manager"))
        for title, activate in (("the API", through_api), ("the hook", lambda: hook("prepare"))):
            added, own = [], []
            for _ in range(ROUNDS):
                time.sleep(0.1)
                before, seconds = seconds_in_fmpm(agent), timed(activate)
                own.append(seconds_in_fmpm(agent) - before)
                added.append(seconds - own[-1])
                agent.api.call("DELETE", f"/v1/fabric/partitions/{hgx.active.pop()}?force=true")
            baseline, median = percentile(own, 0.5), percentile(added, 0.5)
            yield Figure(
                f"an activation through {title}, without fmpm",
                f"median {ms(median)}, p95 {ms(percentile(added, 0.95))}",
                f"{ms(baseline)} in three runs of fmpm",
                f"<= {ms(_GOAL)}",
                median <= _GOAL,
            )
    starts = []
    for _ in range(9):
        starts.append(timed(lambda: hook("prepare")) - baseline)
        hook("release")
    others = [timed(lambda: hook("prepare", guests.domain("g"))) for _ in range(9)]
    bare = f"{ms(percentile(others, 0.5))} for a guest without devices"
    yield Figure("the same while the service is down", ms(percentile(starts, 0.5)), bare, "-", True)
    other = guests.domain("g", "0000:02:00.0", hosts.MDEV)
    median = percentile([timed(lambda: hook("prepare", other)) for _ in range(9)], 0.5)
    name = "the hook, service down, for a guest with a network card and a vGPU"
    yield Figure(name, ms(median), bare, f"<= {ms(_GOAL)}", median <= _GOAL)
