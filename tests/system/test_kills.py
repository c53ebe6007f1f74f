"""Every purpose is killed before each of its steps. The card is never sold half changed."""

import contextlib
import itertools
import json
import signal
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from lab import faults, killing
from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.resets import Resets
from lab.sysfs import Sysfs

GPU = "0000:17:00.0"
ONE_VGPU = "vgpu: {T4-4Q: 1}"


@dataclass
class Case:
    command: tuple[str, ...]
    model: str = "T4"
    layout: str | None = None
    """What the card has at first."""
    new_layout: str | None = None
    after: tuple = ("nvidia", {}, {})
    """Its driver, its vGPUs and its MIG instances in the end."""
    in_placement: bool = False
    prepare: Callable = lambda world: None
    recovers: bool = True
    """Whether `sync` alone finishes or undoes it."""


def reshaping(model, before, after, driver, vgpus, instances, in_placement=False):
    shape = (driver, vgpus, instances)
    return Case(("layout", "apply"), model, before, after, shape, in_placement, recovers=False)


CASES = {
    "layout": reshaping("T4", "vgpu: {T4-1Q: 1}", ONE_VGPU, "nvidia", {"T4-4Q": 1}, {}, True),
    "layout to MIG": reshaping(
        *("A100", "vgpu: {A100-10C: 1}", "vgpu: {A100-2-10C: 2}"),
        *("nvidia", {"A100-2-10C": 2}, {"2g.10gb": 2}),
    ),
    "layout to mixed vGPUs": reshaping(
        *("L40S", "passthrough: true", "vgpu: {L40S-4Q: 1, L40S-24Q: 1}"),
        *("nvidia", {"L40S-4Q": 1, "L40S-24Q": 1}, {}),
    ),
    "layout to passthrough": reshaping(
        "H100", "vgpu: {H100-3-40C: 1}", "passthrough: true", "vfio-pci", {}, {}
    ),
    "cleaning": Case(("clean", GPU), layout=ONE_VGPU, after=("nvidia", {"T4-4Q": 1}, {})),
    "repair": Case(
        ("reset", GPU),
        layout=ONE_VGPU,
        after=("nvidia", {"T4-4Q": 1}, {}),
        prepare=lambda world: faults.log_xid(world.host, GPU, 119),
    ),
    "vfio bind": Case(("vfio", "bind", GPU), after=("vfio-pci", {}, {}), in_placement=True),
    "vfio restore": Case(
        ("vfio", "restore", GPU), prepare=lambda world: world.run("vfio", "bind", GPU)
    ),
    "onboarding": Case(("onboard",)),
    "decommission": Case(("decommission",), layout=ONE_VGPU, in_placement=True, recovers=False),
}


class World:
    def __init__(self, case, folder, name, placement, cli, stack):
        self.case, self.placement, self._cli = case, placement, cli
        self.host = Sysfs(folder / "host")
        self.host.add_machine("0-3")
        faults.boot(self.host)
        self.driver = stack.enter_context(Driver(self.host))
        self.driver.add(GPU, case.model)
        stack.enter_context(Resets(self.host)).equip(GPU)
        self.agent = Agent(folder / "agent", name, self.host.root, None, placement)
        self.agent.configure(layout=self.driver.options, libvirt={"enabled": False})
        self.agent.configure(placement={"owner": "agent", "mdev_types": "nvidia-232"})
        self.agent.configure(health={"hold_down": 0})
        file = folder / "layout.yaml"
        if case.layout:
            file.write_text(f"{{version: 1, layouts: {{a: [{{{case.layout}}}]}}}}")
            self.agent.configure(layout={"file": file})
            self.run("layout", "apply")
            file.write_text(f"{{version: 1, layouts: {{a: [{{{case.new_layout}}}]}}}}")
            self.agent.configure(layout={"file": file if case.new_layout else None})
        case.prepare(self)
        self.run("sync")

    def run(self, *arguments):
        self.driver.settle()
        done = self._cli("--config-file", self.agent.config, *arguments, "--format", "json")
        assert done.status == 0, f"{arguments} {done.out} {done.err}"
        self.driver.settle()
        return json.loads(done.out)

    def shape(self):
        self.driver.settle()
        return self.driver.driver_of(GPU), self.driver.vgpus(GPU), self.driver.instances(GPU)

    def record(self):
        (card,) = json.loads((self.agent.state_path / "state.copy").read_text())["health"]["cards"]
        return card

    def is_offered(self):
        names = self.placement.names(self.agent.name) if self.placement else []
        inventories = (i for name in names for i in self.placement.inventories(name).values())
        return any(inventory["reserved"] < inventory["total"] for inventory in inventories)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_next_run_finishes_what_a_kill_has_left(
    case, placement, name, tmp_path, cli, monkeypatch
):
    server = placement if case.in_placement else None
    half_changed = 0
    for step in itertools.count(1):
        with contextlib.ExitStack() as stack:
            world = World(case, tmp_path / str(step), f"{name}-{step}", server, cli, stack)
            before = world.shape()
            with monkeypatch.context() as environment:
                environment.setenv(killing.AT_STEP, str(step))
                done = world.agent.command(*case.command)
            if done.returncode != -signal.SIGKILL:
                assert (done.returncode, world.shape()) == (0, case.after), done.stderr
                break
            if world.shape() not in (before, case.after):
                half_changed += 1
                assert world.record()["tasks"], step
                assert not world.is_offered(), step
            if case.recovers:
                world.run("sync")
                assert (world.shape() in (before, case.after), world.record()["tasks"]) == (
                    True,
                    {},
                )
            if not (case.command[:2] == ("vfio", "restore") and world.shape() == case.after):
                world.run(*case.command)
            card = world.record()
            assert (world.shape(), card["tasks"], card["fences"]) == (case.after, {}, {}), step
            if case.in_placement:
                assert world.is_offered() == (case.command != ("decommission",)), step
            assert world.run("sync")["changes"] == [], step
    assert step > 5
    assert half_changed or case.command == ("decommission",)
