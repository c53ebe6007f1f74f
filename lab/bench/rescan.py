"""A warm rescan, against lspci on the same tree and against a host ten times the size."""

import functools
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lab import hosts, paths
from lab.bench.report import Figure, ms
from node_agent.host.scan import scan
from node_agent.host.sysroot import PCI_DEVICES, open_sysroot
from node_agent.policy.classify import GpuRules

ROUNDS = 60
RECORDING = paths.SHARED / "hosts/dl360-a2-vgpu.tar.gz"


def reference_host(folder: Path) -> tuple[str, Path]:
    """The recording of a real server if it is at hand, else a built one with as many functions."""
    root = folder / "reference"
    if RECORDING.exists():
        root.mkdir()
        subprocess.run(["tar", "-xf", RECORDING, "-C", root], check=True)
        return "dl360-a2-vgpu", root
    host = hosts.empty_server(root)
    hosts.add_a2(host, "0000:08:00.0")
    for index in range(205):
        host.add(f"0000:7f:{index // 8:02x}.{index % 8}", "8086:2f80", "088000")
    return "a built host", root


def measure(folder: Path) -> Iterator[Figure]:
    name, root = reference_host(folder)
    large = _multiply(root, folder / "large", 10)
    rescan, large_rescan = (
        functools.partial(scan, open_sysroot(str(each)), GpuRules()) for each in (root, large)
    )
    if len(large_rescan().gpus) != 10 * len(rescan().gpus) or large_rescan().warnings:
        raise RuntimeError("the large host is not ten times the small one")
    command = ["lspci", "-nnmm", "-D", "-O", f"sysfs.path={root}/sys/bus/pci"]
    lspci = functools.partial(subprocess.run, command, check=True, capture_output=True)
    small, listed, big = _medians(rescan, lspci, large_rescan)
    functions = len(os.listdir(root / PCI_DEVICES))
    yield Figure(
        f"rescan of {name}, {functions} functions",
        f"{ms(small)}, {listed / small:.1f}x faster",
        f"{ms(listed)} for lspci -nnmm -D",
        ">= 3x faster",
        listed >= 3 * small,
    )
    yield Figure(
        f"rescan of {len(os.listdir(large / PCI_DEVICES))} functions",
        f"{ms(big)}, {big / small:.1f}x slower",
        f"{ms(small)} for {functions}",
        "<= 12x slower",
        big <= 12 * small,
    )


def _medians(*jobs: Callable[[], object]) -> list[float]:
    """Interleave the measurements, so that a busy moment slows them all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(ROUNDS):
        for job, taken in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def _multiply(source: Path, target: Path, times: int) -> Path:
    """The whole tree again in further PCI domains, GPUs, VFs and IOMMU groups included."""
    for copy in range(times):
        for path in source.rglob("*"):
            new = target / _renumber(str(path.relative_to(source)), copy)
            if os.path.lexists(new):
                continue
            new.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                new.symlink_to(_renumber(os.readlink(path), copy))
            elif path.is_file():
                new.write_bytes(path.read_bytes())
            else:
                new.mkdir()
    return target


def _renumber(path: str, copy: int) -> str:
    path = re.sub(r"(?<=iommu_groups/)\d+", lambda old: str(int(old[0]) + 1000 * copy), path)
    return path.replace("0000:", f"{copy:04x}:")
