"""How long `discover` and `show` take from a cold interpreter."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lab import paths
from lab.bench.report import Figure, ms
from lab.bench.rescan import reference_host

ROUNDS = 15
_COMMANDS = (["discover"], ["show", "0000:08:00.0"])
CLOUD_CLIENTS = {"keystoneauth1", "kubernetes", "openstack", "requests", "urllib3"}


def imported_by(*arguments: str) -> set[str]:
    command = [sys.executable, "-X", "importtime", str(paths.NODE_AGENT), *arguments]
    trace = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in trace.splitlines()}


def measure(folder: Path) -> Iterator[Figure]:
    root = str(reference_host(folder)[1])
    discover, show = ([str(paths.NODE_AGENT), *words, "--sysroot", root] for words in _COMMANDS)
    if clients := imported_by(*discover[1:]) & CLOUD_CLIENTS:
        raise RuntimeError(f"discover imports {clients}")
    listing, showing, bare = in_turns(
        discover, show, [sys.executable, "-c", "import oslo_config.cfg"]
    )
    measured, baseline = (
        f"{ms(listing)}, {listing / bare:.2f}x",
        f"{ms(bare)} to import oslo.config",
    )
    yield Figure("discover, start to exit", measured, baseline, "<= 2x", listing <= 2 * bare)
    measured, baseline = f"{ms(showing)}, {showing / listing:.2f}x", f"{ms(listing)} for discover"
    yield Figure("show, start to exit", measured, baseline, "<= 1.2x", showing <= 1.2 * listing)


def in_turns(*commands: Sequence[str], rounds: int = ROUNDS) -> list[float]:
    """Return each command's median time. They take turns, so a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(rounds):
        for command, taken in zip(commands, times, strict=True):
            start = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True)
            taken.append(time.perf_counter() - start)
            if done.returncode > 1 or "Traceback" in done.stderr:
                raise RuntimeError(f"{command} has failed: {done.stderr}")
    return [statistics.median(each) for each in times]
