"""A thousand agents that start together, and that see Placement come back."""

import time
from collections.abc import Iterator
from pathlib import Path

from lab import hosts
from lab.agent import Agent
from lab.bench.crowds import started, watch
from lab.bench.report import Figure
from lab.servers.placement import Placement

SIZE = 1000
OUTAGE_SECONDS = 60


def measure(folder: Path) -> Iterator[Figure]:
    """They share one built host, and have no Kubernetes, so that the cores go to Placement."""
    host = hosts.empty_server(folder / "host")
    for address in ("0000:b1:00.0", "0000:ca:00.0"):
        hosts.add_a100(host, address)
    with Placement(folder / "placement") as placement:
        agents = [
            Agent(folder / f"hv{n}", f"hv{n}", host.root, None, placement) for n in range(SIZE)
        ]
        for each in agents:
            each.configure(placement={"owner": "agent"}, health={"interval": 60})
        logs = [placement.folder / "access.log"]
        with started(logs, [each.config for each in agents]) as (first, settled):
            with placement.stopped():
                time.sleep(OUTAGE_SECONDS)
            back = watch(logs, settled)
        providers = len(placement.get("/resource_providers")["resource_providers"])
    if providers != 3 * SIZE:
        raise RuntimeError(f"Placement has {providers} providers")
    for name, load in (("all start for the first time", first), ("Placement returns", back)):
        yield Figure(f"{SIZE:,} agents, {name}", load.describe(SIZE), "-", "all in sync", True)
