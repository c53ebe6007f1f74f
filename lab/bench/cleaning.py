"""From the end of a tenant's allocation until its card is offered again, and what idling costs."""

import contextlib
import statistics
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from lab import guests, hosts
from lab.agent import Agent
from lab.bench.report import Figure, ms, percentile
from lab.cloud import Cloud, running_cloud
from lab.resets import Resets
from lab.servers.libvirtd import Libvirtd
from lab.waiting import new_lines

CARDS, ROUNDS = 8, 20
RESYNCS = 10
_CLASS = "CUSTOM_PCI_10DE_20F1"


def measure(folder: Path) -> Iterator[Figure]:
    host, cards = hosts.empty_server(folder / "host"), [f"0000:{n + 1}0:00.0" for n in range(CARDS)]
    with running_cloud(folder) as cloud, Libvirtd() as libvirtd, Resets(host) as resets:
        cloud.placement.create("bench", VCPU=64)
        for card in cards:
            hosts.add_a100(host, card)
            resets.equip(card)
            cloud.placement.create(f"bench_{card}", "bench", ["HW_PCI_ONE_TIME_USE"], **{_CLASS: 1})
        service = cloud.enrol(folder / "agent", "bench", host.root, "nova")
        service.configure(libvirt={"uri": libvirtd.socket_uri})
        idle = []
        for enabled in (False, True):
            service.configure(cleaning={"enabled": enabled}, discovery={"interval": 3600})
            service.command("unfence", "all", "--force")  # The cards are new.
            with service.running():
                cloud.wait_until_synced("bench")
                idle.append(_requests_of_resyncs(cloud, service))
                if enabled:
                    took = [
                        _turn_over(cloud, libvirtd, cards[n % CARDS], delay=1 + n / ROUNDS)
                        for n in range(ROUNDS)
                    ]
    bare = statistics.median(each for _, each in took)
    times = [each for each, _ in took]
    yield Figure(
        f"a used card offered again, on a host with {CARDS}",
        f"median {ms(statistics.median(times))}, p95 {ms(percentile(times, 0.95))}",
        f"{ms(bare)} for one write of its inventory",
        "<= 5x",
        statistics.median(times) <= 5 * bare,
    )
    name = f"requests in {RESYNCS} idle resyncs, with cleaning on"
    yield Figure(name, str(idle[1]), f"{idle[0]} with it off", "no more", idle[1] <= idle[0])


def _requests_of_resyncs(cloud: Cloud, service: Agent) -> int:
    time.sleep(4)
    before = len(cloud.placement.agent_requests())
    for _ in range(RESYNCS):
        service.hang_up()
        time.sleep(2)
    return len(cloud.placement.agent_requests()) - before


def _turn_over(cloud: Cloud, libvirtd: Libvirtd, card: str, delay: float) -> tuple[float, float]:
    """Return the time until the release, and that of the bare write with which Nova reserves.

    The allocation ends `delay` after the guest. A fixed delay would always meet the agent's
    polling at the same point.
    """
    placement, provider, tenant = cloud.placement, f"bench_{card}", str(uuid.uuid4())
    path, allocation = (
        placement.path(provider, "inventories"),
        placement.allocate(provider, tenant, **{_CLASS: 1}),
    )
    start = time.perf_counter()
    placement.put(provider, "inventories", {_CLASS: {"total": 1, "reserved": 1}})
    bare = time.perf_counter() - start
    with contextlib.closing(libvirtd.connect()) as connection:
        domain = connection.defineXML(guests.domain(tenant, card, kind="qemu", uuid=tenant))
        time.sleep(2)
        domain.undefine()
    time.sleep(delay)  # Nova frees the ports and volumes in between.
    with new_lines(placement.folder / "access.log") as requests:
        placement.call("DELETE", allocation)
        start = time.perf_counter()
        next(line for line in requests if line.startswith(f"PUT {path}"))
        took = time.perf_counter() - start
    if placement.get(path)["inventories"][_CLASS]["reserved"]:
        raise RuntimeError(f"{card} was not released")
    return took, bare
