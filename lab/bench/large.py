"""A host with 32 cards of 32 VFs: `doctor` with a device_spec for each VF, an event, a fence."""

import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lab import hosts, paths, uevent
from lab.agent import Agent
from lab.bench.report import Figure, ms, timed
from lab.bench.startup import in_turns
from lab.cloud import Cloud, running_cloud
from lab.sysfs import Sysfs
from lab.waiting import new_lines, until
from node_agent.model.hypervisor import FENCE_ANNOTATION

CARDS, VFS, ROUNDS = 32, 32, 9
EVENTS = 21
_FIRST = "0000:10:00.0"
_WHOLE, _WHOLE_CLASS = "0000:b1:00.0", "CUSTOM_PCI_10DE_20F1:1"


def build(folder: Path, cards: int) -> tuple[Sysfs, Path]:
    """Return the host, and a nova.conf that passes each of its VFs through."""
    host, specs = hosts.empty_server(folder / "host"), []
    for number in range(cards):
        for vf in hosts.add_l40s(host, f"0000:{0x10 + number:02x}:00.0", VFS):
            host.add_vendor_vfio(vf, {}, current=1147)
            specs.append(json.dumps({"address": vf, "product_id": "26b9", "managed": "no"}))
    alias = {"name": "l40s", "vendor_id": "10de", "product_id": "26b9", "device_type": "type-VF"}
    lines = ["[pci]", "report_in_placement = true", f"alias = {json.dumps(alias)}"]
    (folder / "nova.conf").write_text("\n".join((*lines, *(f"device_spec = {s}" for s in specs))))
    return host, folder / "nova.conf"


def measure(folder: Path) -> Iterator[Figure]:
    built = {cards: build(folder / str(cards), cards) for cards in (1, CARDS // 2, CARDS)}
    commands: list[list[str]] = []
    for cards, with_nova in ((CARDS, True), (CARDS, False), (CARDS // 2, True), (1, True)):
        agent = Agent(folder / f"doctor{len(commands)}", "bench", built[cards][0].root, None, None)
        agent.configure(nova={"config_files": built[cards][1] if with_nova else None})
        commands.append([str(paths.NODE_AGENT), "--config-file", str(agent.config), "doctor"])
    whole, without, half, one = in_turns(*commands, rounds=5)
    name = f"doctor on {CARDS} cards of {VFS} VFs"
    measured = f"{ms(whole)}, {whole / without:.2f}x"
    yield Figure(name, measured, f"{ms(without)} without nova.conf", "<= 2x", whole <= 2 * without)
    growth = (whole - one) / (half - one)
    baseline = f"{ms(half)} for {CARDS // 2} cards, {ms(one)} for one"
    yield Figure(f"{name}: growth", f"{growth:.1f}x", baseline, "linear: 2.1x", growth <= 2.5)
    with running_cloud(folder) as cloud:
        small, large = (_event(cloud, folder, n, *built[n]) for n in (1, CARDS))
        alone, beside = (_fence(cloud, folder / f"fence{n}", n) for n in (0, CARDS))
    yield Figure(
        f"an event on {CARDS} cards, to the Hypervisor",
        f"{ms(large[0])}, {large[0] / large[1]:.2f}x",
        f"{ms(large[1])} for the bare write; on one card {ms(small[0])} and {ms(small[1])}",
        "<= 1.5x",
        large[0] <= 1.5 * large[1],
    )
    yield Figure(
        f"a fence by annotation, beside {CARDS} more cards",
        f"{ms(beside[0])}, {beside[0] / alone[0]:.2f}x; storing it takes {ms(beside[1])}",
        f"{ms(alone[0])} and {ms(alone[1])} on a host with one card",
        "<= 1.5x",
        beside[0] <= 1.5 * alone[0],
    )


def _fence(cloud: Cloud, folder: Path, more_cards: int) -> tuple[float, float]:
    """Return the median times until Placement's write, and until the annotation is stored."""
    name = f"fence{more_cards}"
    host, nova = build(folder, more_cards)
    hosts.add_a100(host, _WHOLE)
    with nova.open("a") as file:
        file.write(f"\ndevice_spec = {json.dumps({'address': _WHOLE})}")
    service = cloud.enrol(folder / "agent", name, host.root)
    service.configure(nova={"config_files": nova})
    times, answers = [], []
    with service.running():
        cloud.wait_until_synced(name)
        for _ in range(ROUNDS):
            until(lambda: cloud.placement.candidates(name, _WHOLE_CLASS), pause=0.2)
            time.sleep(2)
            with new_lines(cloud.placement.folder / "access.log") as requests:
                start = time.perf_counter()
                cloud.kubernetes.annotate(name, FENCE_ANNOTATION, json.dumps({_WHOLE: "bench"}))
                answers.append(time.perf_counter() - start)
                next(line for line in requests if line.startswith("PUT"))
                times.append(time.perf_counter() - start)
            if cloud.placement.candidates(name, _WHOLE_CLASS):
                raise RuntimeError("the write that was timed is not the fence")
            time.sleep(1)
            cloud.kubernetes.annotate(name, FENCE_ANNOTATION, None)
    return statistics.median(times), statistics.median(answers)


def _event(cloud: Cloud, folder: Path, cards: int, host: Sysfs, nova: Path) -> tuple[float, float]:
    """Return the median time from a card's changing its driver, and that of the bare write.

    The machine's speed drifts, so the two are mixed, and each follows the same pause.
    """
    kubernetes = cloud.kubernetes
    name = f"large{cards}"
    service = cloud.enrol(folder / name, name, host.root)
    service.configure(nova={"config_files": nova})
    drivers = itertools.cycle(("nvidia-next", "nvidia"))

    def event() -> float:
        driver = next(drivers)
        with new_lines(kubernetes.folder / "audit.log") as requests:
            host.bind(_FIRST, driver)
            start = time.perf_counter()
            uevent.send(service.pid, device=_FIRST)
            next(line for line in requests if '"verb":"patch"' in line)
            took = time.perf_counter() - start
        if cloud.gpu(name, _FIRST)["driver"] != driver:
            raise RuntimeError("the write that was timed is not the event's")
        return took

    def bare_write() -> float:
        status["gpu"]["kernel"] = str(time.time())
        body = {"apiVersion": f"{kubernetes.group}/v1", "kind": "Hypervisor", "status": status}
        path = kubernetes.path(f"{name}-bare") + "/status"
        return timed(lambda: kubernetes.apply(path, body, "node-agent"))

    times: dict[Callable[[], float], list[float]] = {event: [], bare_write: []}
    turns = [event, bare_write] * EVENTS
    random.Random(0).shuffle(turns)
    with service.running():
        cloud.wait_until_synced(name)
        status = kubernetes.hypervisor(name)["status"]
        kubernetes.create_hypervisor(f"{name}-bare")
        bare_write()
        for turn in turns:
            time.sleep(2)
            times[turn].append(turn())
    return statistics.median(times[event]), statistics.median(times[bare_write])
