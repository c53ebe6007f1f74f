"""What 20 and 200 hosts ask of the servers: at a common start, idle, and after an outage."""

import time
from collections.abc import Iterator
from pathlib import Path

from lab import hosts
from lab.bench.crowds import Load, started, watch
from lab.bench.report import Figure
from lab.cloud import Cloud, running_cloud

SIZES = (20, 200)
INTERVAL = 60
OUTAGE_SECONDS = 70


def measure(folder: Path) -> Iterator[Figure]:
    small, large = (_phases(folder / str(size), size) for size in SIZES)
    for name, load in large.items():
        few, many = (
            sum(each[name].requests) / n for each, n in zip((small, large), SIZES, strict=True)
        )
        goals = {
            "idle": ("no more a host", many <= 1.1 * few),
            "both servers back": ("30 s", load.seconds <= 30),
        }
        yield Figure(
            f"{SIZES[1]} hosts, {name}: requests to kube-apiserver + Placement",
            load.describe(SIZES[1]),
            f"{small[name].describe(SIZES[0])} with {SIZES[0]}",
            *goals.get(name, ("-", True)),
        )


def _phases(folder: Path, size: int) -> dict[str, Load]:
    with running_cloud(folder) as cloud:
        logs = (cloud.kubernetes.folder / "audit.log", cloud.placement.folder / "access.log")
        configs = [_enrol(cloud, folder, f"hv{index}") for index in range(size)]
        with started(logs, configs) as (first, _):
            time.sleep(5)
        with started(logs, configs) as (again, settled):
            time.sleep(INTERVAL)
            writes, end = cloud.writes(), time.monotonic() + 3 * INTERVAL
            idle = watch(logs, lambda: time.monotonic() >= end)
            if cloud.writes() != writes:
                raise RuntimeError("an idle fleet has written")
            with cloud.kubernetes.stopped(), cloud.placement.stopped():
                time.sleep(OUTAGE_SECONDS)
            back = watch(logs, settled)
    return {"first start": first, "restart": again, "idle": idle, "both servers back": back}


def _enrol(cloud: Cloud, folder: Path, name: str) -> Path:
    host = hosts.empty_server(folder / name / "host")
    for address in ("0000:b1:00.0", "0000:ca:00.0"):
        hosts.add_a100(host, address)
    agent = cloud.enrol(folder / name, name, host.root)
    agent.configure(discovery={"interval": INTERVAL}, placement={"start_spread": None})
    return agent.config
