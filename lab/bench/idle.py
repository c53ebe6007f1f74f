"""What the service costs while nothing changes, with a real libvirtd and the default interval."""

import contextlib
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from lab import guests
from lab.bench.report import Figure
from lab.bench.rescan import reference_host
from lab.cloud import Cloud, running_cloud
from lab.processes import peak_mib
from lab.servers.libvirtd import Libvirtd

SECONDS = 180
GUESTS = 50
_LIBRARIES = "kubernetes, libvirt, oslo_config.cfg, oslo_log.log, oslo_service.backend, tenacity"


def measure(folder: Path) -> Iterator[Figure]:
    _, root = reference_host(folder)
    with (
        running_cloud(folder) as cloud,
        Libvirtd() as libvirtd,
        _sleeper("openstack") as sleeper,
        _sleeper("keystoneauth1.loading") as without_sdk,
    ):
        with contextlib.closing(libvirtd.connect()) as connection:
            for index in range(GUESTS):
                connection.defineXML(guests.domain(f"guest-{index}", kind="qemu"))
        service = cloud.enrol(folder / "agent", "bench", root)
        service.configure(libvirt={"uri": libvirtd.socket_uri})
        with service.running():
            cloud.wait_until_synced("bench")
            time.sleep(5)
            processes = (service.pid, sleeper)
            writes, requests = cloud.writes(), _requests(cloud)
            reads = len(cloud.placement.agent_requests())
            before = [_cpu_seconds(pid) for pid in processes]
            time.sleep(SECONDS)
            used, floor = (
                (_cpu_seconds(pid) - start) / SECONDS
                for pid, start in zip(processes, before, strict=True)
            )
            peak, libraries, fewer = map(peak_mib, (*processes, without_sdk))
            reads = len(cloud.placement.agent_requests()) - reads
            in_all = f"{_requests(cloud) - requests} requests in all"
            written = cloud.writes() - writes
    yield Figure(f"idle for {SECONDS} s: writes", str(written), in_all, "0", written == 0)
    resyncs = math.ceil(SECONDS / (0.9 * 60))
    yield Figure(
        "idle: reads of Placement",
        str(reads),
        f"up to {resyncs} resyncs",
        "one each",
        reads <= resyncs,
    )
    asleep = "with the libraries alone"
    yield Figure("idle: a core", f"{used:.3%}", f"{floor:.3%} {asleep}", "<= 0.2%", used <= 0.002)
    baseline = f"{libraries:.0f} MiB {asleep}, and {fewer:.0f} MiB without openstacksdk"
    yield Figure(
        "peak resident memory",
        f"{peak:.0f} MiB, {peak / libraries:.2f}x",
        baseline,
        "<= 1.2x",
        peak <= 1.2 * libraries,
    )


@contextlib.contextmanager
def _sleeper(openstack_client: str) -> Iterator[int]:
    program = f"import {_LIBRARIES}, {openstack_client}, time; time.sleep(3600)"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def _requests(cloud: Cloud) -> int:
    return len(cloud.kubernetes.agent_requests()) + len(cloud.placement.agent_requests())


def _cpu_seconds(pid: int) -> float:
    """The process's CPU clock, which counts threads that have ended and is finer than ticks."""
    return time.clock_gettime((~pid << 3) | 2)
