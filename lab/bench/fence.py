"""From the verdict on a GPU to Placement's offering it no more."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lab import faults, hosts
from lab.agent import Agent
from lab.bench.floor import PAUSE, Floor
from lab.bench.report import Figure, ms, percentile
from lab.cloud import Cloud, running_cloud
from lab.servers.placement import Placement
from lab.sysfs import Profile, Sysfs
from lab.waiting import new_lines, until

ROUNDS = 20
ROUNDS_FOR_THE_GOAL = 100
"""With 20, the ratio varies by more than its distance from the goal."""
_CARD = "0000:17:00.0"


@dataclass(frozen=True)
class _Case:
    title: str
    owner: str
    vfs: int
    in_bulk: bool = True

    @property
    def resources(self) -> str:
        return "VGPU:1" if self.vfs else "CUSTOM_PCI_10DE_20F1:1"


_CASES = (
    _Case("a whole card", "agent", 0, in_bulk=False),
    _Case("16 VFs, reserved without the service role", "agent", 16, in_bulk=False),
    _Case("4 VFs of Nova's, by allocation", "nova", 4),
    _Case("16 VFs, reserved", "agent", 16),
)


def measure(folder: Path) -> Iterator[Figure]:
    with running_cloud(folder) as cloud:
        for index, case in enumerate(_CASES):
            name = f"bench{index}"
            if case.in_bulk and not _CASES[index - 1].in_bulk:
                cloud.placement.let_admin_reshape()
            host = _build(folder / name, case)
            service = cloud.enrol(folder / f"{name}-agent", name, host.root)
            service.configure(placement={"mdev_types": "nvidia-744"})
            service.json("sync")
            service.json("withdraw")
            service.configure(placement={"owner": case.owner}, health={"grace": 0, "hold_down": 0})
            twin = cloud.enrol(folder / f"{name}-twin", f"{name}-twin", host.root)
            twin.configure(placement={"mdev_types": "nvidia-744"})
            twin.json("sync")
            pauses = random.Random(0)
            floor = Floor(twin)
            rounds, bare, least = [], [], []
            with service.running():
                cloud.wait_until_synced(name)
                # The machine's speed drifts, so the two take turns.
                for _ in range(ROUNDS if case.vfs else ROUNDS_FOR_THE_GOAL):
                    rounds.append(_round(cloud, service, host, case, pauses))
                    time.sleep(0.3)  # The agent is lifting the fence.
                    if not case.vfs:
                        least.append(_least_work(floor, cloud.placement, twin.name))
                    bare.append(_warm_bare_writes(cloud.placement, twin.name))
            yield _figure(case, rounds, bare, least)


def _figure(case: _Case, rounds: list[float], bare: list[float], least: list[float]) -> Figure:
    bare_median = percentile(bare, 0.5)
    ratio = percentile(rounds, 0.5) / bare_median
    baseline = f"{ms(bare_median)}, {ms(percentile(bare, 0.95))} for the bare writes"
    if least:
        baseline += f"; the floor is {percentile(least, 0.5) / bare_median:.2f}x"
    return Figure(
        f"fence, {case.title}: median, p95",
        f"{ms(percentile(rounds, 0.5))}, {ms(percentile(rounds, 0.95))}; {ratio:.2f}x",
        baseline,
        "-" if case.vfs else "<= 1.5x",
        bool(case.vfs) or ratio <= 1.5,
    )


def _build(root: Path, case: _Case) -> Sysfs:
    host = hosts.empty_server(root)
    if case.vfs:
        host.add(_CARD, "10de:25b6", driver="nvidia")
        host.add_vfs(_CARD, case.vfs)
        host.add_mdev_types(_CARD, [Profile("nvidia-744", "NVIDIA A2-1Q", 1024, 16)])
    else:
        hosts.add_a100(host, _CARD)
    return host


def _round(cloud: Cloud, service: Agent, host: Sysfs, case: _Case, pauses: random.Random) -> float:
    """The clock starts at the fault itself, so it includes the scan that leads to the verdict."""
    placement = cloud.placement

    def candidates() -> list[str]:
        return placement.candidates(service.name, case.resources)

    providers = case.vfs or 1
    until(lambda: len(candidates()) == providers, pause=0.2)
    time.sleep(pauses.uniform(0.3, 1.2))
    needed = 1 if case.owner == "nova" else providers
    written = 0
    with new_lines(placement.folder / "access.log") as requests:
        start = time.perf_counter()
        faults.fall_off_bus(host, _CARD)
        service.announce_change(_CARD)
        while written < needed:
            line = next(requests)
            is_bulk = case.in_bulk and line.startswith("POST /reshaper")
            written += needed if is_bulk else line.startswith("PUT")
        elapsed = time.perf_counter() - start
    if left := candidates():
        raise RuntimeError(f"{left} can still be scheduled")
    faults.answer_again(host, _CARD)
    service.announce_change()
    return elapsed


def _least_work(floor: Floor, placement: Placement, root: str) -> float:
    """Time what no fence can do without: reading the card and its provider, a save and a write."""
    root_uuid = placement.find(root)["uuid"]
    (child,) = (each for each in floor.placement.tree(root_uuid) if each.parent_uuid)
    held = floor.placement.fill(child).inventories
    flipped = {name: replace(each, reserved=1 - each.reserved) for name, each in held.items()}
    time.sleep(PAUSE)
    start = time.perf_counter()
    floor.read_card(_CARD)
    floor.placement.by_uuid(child.uuid)
    floor.save()
    floor.placement.set_inventories(child, flipped)
    return time.perf_counter() - start


def _warm_bare_writes(placement: Placement, root: str) -> float:
    """Time the bare writes at their quickest, which is when they have just run."""
    _bare_writes(placement, root)
    return _bare_writes(placement, root)


def _bare_writes(placement: Placement, root: str) -> float:
    """One list of the tree, and one request for all of its inventories."""
    children = [name for name in placement.names(root) if name != root]
    inventories = {name: placement.inventories(name) for name in children}
    uuid, bodies = placement.find(root)["uuid"], {}
    start = time.perf_counter()
    for each in placement.get("/resource_providers", in_tree=uuid)["resource_providers"]:
        if held := inventories.get(each["name"]):
            flipped = {k: v | {"reserved": 1 - v["reserved"]} for k, v in held.items()}
            generation = {"resource_provider_generation": each["generation"]}
            bodies[each["uuid"]] = generation | {"inventories": flipped}
    if len(bodies) > 1:
        body, service = {"inventories": bodies, "allocations": {}}, {"X-Roles": "admin,service"}
        placement.call("POST", "/reshaper", body, headers=service)
    else:
        ((child, only),) = bodies.items()
        placement.call("PUT", f"/resource_providers/{child}/inventories", only)
    return time.perf_counter() - start
