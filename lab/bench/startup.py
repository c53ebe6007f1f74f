"""How long `discover` takes from a cold interpreter."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from lab import paths
from lab.bench.report import Figure, ms
from lab.bench.rescan import reference_host

ROUNDS = 15
CLOUD_CLIENTS = {"keystoneauth1", "kubernetes", "openstack", "requests", "urllib3"}


def imported_by(*arguments: str) -> set[str]:
    command = [sys.executable, "-X", "importtime", str(paths.NODE_AGENT), *arguments]
    trace = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in trace.splitlines()}


def measure(folder: Path) -> Iterator[Figure]:
    arguments = ("discover", "--sysroot", str(reference_host(folder)[1]))
    clients = imported_by(*arguments) & CLOUD_CLIENTS
    baseline = median_seconds(sys.executable, "-c", "import kubernetes, openstack")
    yield Figure(
        "discover, start to exit",
        f"{ms(median_seconds(str(paths.NODE_AGENT), *arguments))}, {len(clients)} cloud clients",
        f"{ms(baseline)} to import them",
        "no cloud client",
        not clients,
    )


def median_seconds(*command: str) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
