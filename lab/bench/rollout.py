"""A rollout of 1,000 and 10,000 hosts with eight guests each, as a whole command."""

import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from lab import fleets, guests, paths
from lab.bench.report import Figure
from lab.fleets import Json

SIZES = (1000, 10000)
_TYPES = {"nvidia-745": 8, "nvidia-746": 4}
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[2:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], 'w'))"
)
_PARSE = "import json, sys; json.load(open(sys.argv[1]))"


def measure(folder: Path) -> Iterator[Figure]:
    path, first = folder / "fleet.json", 0.0
    for size in SIZES:
        chance = random.Random(0)
        with path.open("w") as file:
            json.dump({"items": [_host(chance, f"hv{each}") for each in range(size)]}, file)
        command = (str(paths.NODE_AGENT), "rollout", "--fleet", str(path), "--format", "json")
        seconds, peak = _run(folder / "plan.json", *command)
        plan = json.loads((folder / "plan.json").read_text())
        if sum(map(len, plan["waves"])) != size:
            raise RuntimeError(f"the rollout has left hosts out: {plan['blocked'][:1]}")
        bare, bare_peak = _run(folder / "parsed", sys.executable, "-c", _PARSE, str(path))
        yield Figure(
            f"rollout, {size:,} hosts in {len(plan['waves'])} waves",
            f"{seconds:.1f} s, {peak:.0f} MiB",
            f"{bare:.2f} s, {bare_peak:.0f} MiB to parse the file",
            "<= 15x the time of 1,000" if first else "<= 10 s, 300 MiB",
            seconds <= 15 * first if first else seconds <= 10 and peak <= 300,
        )
        first = first or seconds


def _run(output: Path, *command: str) -> tuple[float, float]:
    """Return the seconds and the peak MiB. A child of this large process would inherit its peak."""
    start, report = time.perf_counter(), output.with_suffix(".peak")
    measured = (sys.executable, "-c", _MEASURE, str(report), *command)
    with output.open("w") as file:
        subprocess.run(measured, stdout=file, check=True)
    return time.perf_counter() - start, int(report.read_text()) / 1024


def _host(chance: random.Random, name: str) -> Json:
    """Eight A100s and an A2, about three quarters of them in use."""
    kind = chance.choice(list(_TYPES))
    sizes = chance.choice(([1, 1, 2, 2], [1, 1, 1, 4], [1, 1, 1, 2], [2, 2, 2, 2], [1, 1, 1, 1]))
    devices = [*(["whole"] * size for size in sizes), [kind], [kind], [kind], []]
    residents: list[Json] = []
    for number, held in enumerate(devices):
        vcpus = chance.choice((2, 4, 8, 16))
        made = fleets.guest(f"{name}-{number}", *held, vcpus=vcpus, memory=vcpus * 4096)
        residents.append(made | {"id": guests.guest_id(made["name"])})
    shared = fleets.vgpu_card({kind: _TYPES[kind] - 3}, held=True)
    shared["slots"][0]["used"] = 3
    cards = [shared, *(fleets.whole_card(int(each >= sum(sizes))) for each in range(8))]
    free = 128 - sum(each["vcpus"] for each in residents)
    return fleets.hypervisor(name, cards, residents, capacity=(free, free * 4096))
