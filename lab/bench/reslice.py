"""`reslice` on 1,000 and 10,000 hosts, and a month of demand on 600."""

import json
import random
import subprocess
from collections.abc import Iterator
from pathlib import Path

from lab import demand, fleets, paths
from lab.bench.report import Figure, timed

SIZES = (1000, 10000)
_PER_CARD = {"L40S-12Q": 4, "L40S-24Q": 2, "L40S": 1}


def measure(folder: Path) -> Iterator[Figure]:
    for size in SIZES:
        yield _speed(folder / "fleet.json", size)
    for shifts in (True, False):
        requests = demand.month(shifts)
        fixed = demand.best_fixed_split(requests)
        start = demand.best_fixed_split(demand.month(shifts=False)).split if shifts else fixed.split
        following = demand.with_reslice(requests, start)
        yield Figure(
            f"a month of {len(requests):,} requests, {'shifting' if shifts else 'steady'}",
            str(following),
            f"{fixed}, with the best fixed split",
            "half its refusals" if shifts else "none",
            not shifts or 2 * following.refused <= fixed.refused,
        )


def _speed(path: Path, size: int) -> Figure:
    chance = random.Random(0)

    def card() -> tuple[str, int]:
        kind = chance.choice(list(_PER_CARD))
        return kind, chance.randint(0, _PER_CARD[kind])

    hosts = [fleets.sliced_host(f"hv{n}", [card() for _ in range(8)]) for n in range(size)]
    path.write_text(json.dumps({"items": hosts}))

    def seconds(*arguments: str) -> float:
        command = (str(paths.NODE_AGENT), *arguments, "--fleet", str(path), "--format", "json")
        runs = (
            timed(lambda: subprocess.run(command, capture_output=True, check=True))
            for _ in range(3)
        )
        return min(runs)

    wishes = (f"--free=L40S-12Q={7 * size}", f"--free=L40S-24Q={2 * size}", f"--free=L40S={size}")
    planning, counting = seconds("reslice", *wishes), seconds("fleet")
    return Figure(
        f"reslice, {size:,} hosts",
        f"{planning:.1f} s",
        f"{counting:.1f} s for fleet",
        "<= 2x",
        planning <= 2 * counting,
    )
