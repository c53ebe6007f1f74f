"""A thousand agents that start together, restart together, and see Placement come back."""

import contextlib
import math
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import requests

from lab import hosts
from lab.agent import Agent
from lab.bench.crowds import Load, started, watch
from lab.bench.report import Figure, ms, percentile, timed
from lab.servers.placement import Placement

SIZE = 1000
OUTAGE_SECONDS = 60
_RESTART = "all restart"
_PHASES = ("all start for the first time", _RESTART, "Placement returns")


def measure(folder: Path) -> Iterator[Figure]:
    """They share one built host, and have no Kubernetes, so that the cores go to Placement."""
    host = hosts.empty_server(folder / "host")
    for address in ("0000:b1:00.0", "0000:ca:00.0"):
        hosts.add_a100(host, address)
    alone = _phases(folder / "alone", host.root, 1)
    together = _phases(folder / "together", host.root, SIZE)
    for name, (lone, quiet), (load, waits) in zip(_PHASES, alone, together, strict=True):
        most = 2 if name == _RESTART else 2 * lone.requests[0]
        yield Figure(
            f"{SIZE:,} agents, {name}",
            load.describe(SIZE),
            f"{lone.requests[0]} requests alone",
            f"<= {most} a host",
            load.requests[0] <= most * SIZE,
        )
        yield Figure(
            "  another client's read meanwhile",
            f"median {ms(statistics.median(waits))}, p95 {ms(percentile(waits, 0.95))}, "
            f"at most {ms(max(waits))}",
            ms(statistics.median(quiet)),
            "none fails, median <= 5x",
            max(waits) < math.inf and statistics.median(waits) <= 5 * statistics.median(quiet),
        )


def _phases(folder: Path, sysroot: Path, size: int) -> list[tuple[Load, list[float]]]:
    """Return each phase's load, and how long another client waited for each of its answers."""
    with Placement(folder / "placement") as placement:
        agents = [Agent(folder / f"hv{n}", f"hv{n}", sysroot, None, placement) for n in range(size)]
        for each in agents:
            each.configure(
                placement={"owner": "agent", "start_spread": None},  # None restores the default.
                health={"interval": 60},
            )
        logs, configs = [placement.folder / "access.log"], [each.config for each in agents]
        with _bystander(placement) as waits:
            with started(logs, configs) as (first, _):
                phases = [(first, _during(waits, first))]
            with started(logs, configs) as (again, settled):
                phases.append((again, _during(waits, again)))
                with placement.stopped():
                    time.sleep(OUTAGE_SECONDS)
                back = watch(logs, settled)
                phases.append((back, _during(waits, back)))
        providers = len(placement.get("/resource_providers")["resource_providers"])
    if providers != 3 * size:
        raise RuntimeError(f"Placement has {providers} providers")
    return phases


def _during(waits: dict[float, float], load: Load) -> list[float]:
    began = time.monotonic() - load.seconds
    return [wait for sent, wait in waits.copy().items() if sent >= began]


@contextlib.contextmanager
def _bystander(placement: Placement) -> Iterator[dict[float, float]]:
    """Read as Nova would, twice a second. Yield each wait by the time when it began."""
    waits: dict[float, float] = {}
    over = threading.Event()

    def read() -> None:
        while not over.wait(0.5):
            sent = time.monotonic()
            try:
                waits[sent] = timed(lambda: placement.find("nobody"))
            except requests.RequestException as error:
                if "Connection refused" not in str(error):  # Placement is stopped on purpose.
                    print(f"The other client's read failed: {error}", flush=True)
                waits[sent] = math.inf

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield waits
    finally:
        over.set()
        thread.join()
