"""What 20 and 200 hosts ask of the servers: at a common start, idle, and after an outage."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lab import hosts, paths
from lab.bench.report import Figure
from lab.cloud import Cloud, running_cloud
from lab.waiting import until

SIZES = (20, 200)
INTERVAL = 60
OUTAGE_SECONDS = 70
_HOSTS_A_PROCESS = 50


@dataclass(frozen=True)
class _Load:
    """For kube-apiserver and Placement."""

    requests: tuple[int, ...]
    peaks: tuple[int, ...]
    seconds: float

    def describe(self, size: int) -> str:
        each = " + ".join(f"{count / size:.1f}" for count in self.requests)
        return f"{each} a host in {self.seconds:.0f} s, peak {' + '.join(map(str, self.peaks))}/s"


def measure(folder: Path) -> Iterator[Figure]:
    small, large = (_phases(folder / str(size), size) for size in SIZES)
    for name, load in large.items():
        few, many = (
            sum(each[name].requests) / n for each, n in zip((small, large), SIZES, strict=True)
        )
        idle = name == "idle"
        yield Figure(
            f"{SIZES[1]} hosts, {name}: requests to kube-apiserver + Placement",
            load.describe(SIZES[1]),
            f"{small[name].describe(SIZES[0])} with {SIZES[0]}",
            "no more a host" if idle else "-",
            not idle or many <= 1.1 * few,
        )


def _phases(folder: Path, size: int) -> dict[str, _Load]:
    with running_cloud(folder) as cloud:
        configs = [_enrol(cloud, folder, f"hv{index}") for index in range(size)]
        with _started(cloud, configs) as (first, _):
            time.sleep(5)
        with _started(cloud, configs) as (again, settled):
            time.sleep(INTERVAL)
            writes, end = cloud.writes(), time.monotonic() + 3 * INTERVAL
            idle = _watch(cloud, lambda: time.monotonic() >= end)
            if cloud.writes() != writes:
                raise RuntimeError("an idle fleet has written")
            with cloud.kubernetes.stopped(), cloud.placement.stopped():
                time.sleep(OUTAGE_SECONDS)
            back = _watch(cloud, settled)
    return {"first start": first, "restart": again, "idle": idle, "both servers back": back}


@contextlib.contextmanager
def _started(cloud: Cloud, configs: list[Path]) -> Iterator[tuple[_Load, Callable[[], bool]]]:
    """Yields what the start has cost, and a test of whether every publisher's last pass worked."""
    with contextlib.ExitStack() as stack:
        crowds = [
            stack.enter_context(_crowd(configs[start : start + _HOSTS_A_PROCESS]))
            for start in range(0, len(configs), _HOSTS_A_PROCESS)
        ]

        def answers() -> set[str]:
            return {crowd.stdout.readline().strip() for crowd in crowds if crowd.stdout}

        def settled() -> bool:
            for crowd in crowds:
                print(file=crowd.stdin, flush=True)
            return answers() == {"0"}

        if answers() != {"ready"}:
            raise RuntimeError("the simulated hosts did not start")
        yield _watch(cloud, settled), settled


def _enrol(cloud: Cloud, folder: Path, name: str) -> Path:
    host = hosts.empty_server(folder / name / "host")
    for address in ("0000:b1:00.0", "0000:ca:00.0"):
        hosts.add_a100(host, address)
    agent = cloud.enrol(folder / name, name, host.root)
    agent.configure(discovery={"interval": INTERVAL})
    return agent.config


@contextlib.contextmanager
def _crowd(configs: list[Path]) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "lab.bench.crowd", *map(str, configs)]
    with subprocess.Popen(
        command, cwd=paths.PROJECT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _watch(cloud: Cloud, is_over: Callable[[], bool]) -> _Load:
    """Counts the lines that the servers log, second by second."""
    names = (cloud.kubernetes.folder / "audit.log", cloud.placement.folder / "access.log")
    with names[0].open("rb") as audit, names[1].open("rb") as access:
        for log in (audit, access):
            log.seek(0, 2)
        began = last = time.monotonic()
        totals, peaks = [0, 0], [0, 0]

        def count() -> bool:
            nonlocal last
            time.sleep(1)
            over, now = is_over(), time.monotonic()
            # A watch is logged when it starts, and again when it ends.
            ended = (b'"ResponseComplete"', b'"verb":"watch"')
            for index, log in enumerate((audit, access)):
                new = sum(not all(mark in line for mark in ended) for line in log.readlines())
                totals[index] += new
                peaks[index] = max(peaks[index], round(new / (now - last)))
            last = now
            return over

        until(count, timeout=900, pause=0)
    return _Load(tuple(totals), tuple(peaks), last - began)
