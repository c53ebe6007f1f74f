"""Seeded histories of faults, recoveries, crashes and other writers, on real Placement."""

import contextlib
import random

import pytest

from lab import faults, hosts
from lab.agent import in_process
from node_agent.agent.builder import SnapshotBuilder
from node_agent.model.errors import AgentError
from node_agent.model.pci import PciAddress
from node_agent.policy.health import manual
from node_agent.state.store import DiskStore

T4, ONE, TWO = "0000:3b:00.0", "0000:b1:00.0", "0000:ca:00.0"
CLASSES = {T4: "VGPU", ONE: "CUSTOM_PCI_10DE_20F1", TWO: "CUSTOM_PCI_10DE_20F1"}
UNHEALTHY, THEIRS = "CUSTOM_GPU_UNHEALTHY", "CUSTOM_RACK_7"
STEPS = 60


class Crash(BaseException):
    pass


class CrashingStore(DiskStore):
    """Dies just before or just after a write of the state, and so between any two steps."""

    fuse = -1

    @contextlib.contextmanager
    def update(self):
        with super().update() as state:
            yield state
            self._burn()
        self._burn()

    def _burn(self):
        self.fuse -= 1
        if self.fuse == 0:
            raise Crash


class World:
    def __init__(self, placement, agent, host, proxy, owner, seed):
        self.placement, self.agent, self.host, self.proxy = placement, agent, host, proxy
        self.owner, self.random, self.now = owner, random.Random(seed), 1_800_000_000.0
        self.providers = {gpu: f"{agent.name}_{gpu.upper()}" for gpu in (ONE, TWO)}
        self.providers[T4] = f"{agent.name}_pci_0000_3b_00_0"
        self.dead, self.fenced_by_hand, self.marked = set(), set(), set()
        self.theirs = dict.fromkeys(CLASSES, 0)
        self.effective = 0
        if owner == "nova":
            placement.create(agent.name, VCPU=8)
            for gpu, name in self.providers.items():
                placement.create(name, agent.name, **{CLASSES[gpu]: 16 if gpu == T4 else 1})
        self.restart()

    def restart(self):
        self.core = core = in_process(self.agent.config, dry_run=False, publishes=True)
        core.store = self.store = CrashingStore(self.agent.state_path, str(self.host.root))
        core.builder = SnapshotBuilder(lambda: core.settings, clock=lambda: self.now)

    def publish(self):
        for failure in self.core.reconcile()[1].errors:
            raise failure.error()

    def stock(self, gpu):
        return self.placement.inventories(self.providers[gpu])[CLASSES[gpu]]

    def on_offer(self, gpu):
        resources = f"{CLASSES[gpu]}:1"
        found = self.placement.candidates(self.agent.name, resources, required=f"!{UNHEALTHY}")
        return self.providers[gpu] in found

    def die_or_recover(self, gpu):
        if gpu not in self.dead:
            self.random.choice((faults.fall_off_bus, type(self.host).remove))(self.host, gpu)
        elif (self.host.devices / gpu).exists():
            faults.answer_again(self.host, gpu)
        else:
            (hosts.add_t4 if gpu == T4 else hosts.add_a100)(self.host, gpu)
        self.dead ^= {gpu}

    def fence_or_unfence(self, gpu):
        def change(state, _):
            card = state.history.card(PciAddress.parse(gpu))
            if gpu in self.fenced_by_hand:
                return manual.unfence(state.history, card, card.faults)
            return manual.fence(state.history, card, "by hand", self.now)

        with contextlib.suppress(AgentError):
            self.core.scan(change, save=True)
            self.fenced_by_hand ^= {gpu}

    def other_writer(self, gpu):
        name, stock = self.providers[gpu], self.stock(gpu)
        self.placement.set_traits(name, self.placement.traits(name) | {THEIRS})
        self.marked.add(gpu)
        # A reservation of everything on top of the agent's own leaves no trace in Placement.
        noted = any(tree.reserved_before for tree in self.store.read().trees.values())
        choices = range(stock["total"] + (not noted))
        amount = self.random.choice((choices[0], choices[-1], self.random.choice(choices)))
        self.placement.put(name, "inventories", {CLASSES[gpu]: stock | {"reserved": amount}})
        self.theirs[gpu] = amount

    def nova_refreshes(self, _):
        if self.owner == "nova" and (self.host.devices / T4).exists():
            self.placement.put(self.providers[T4], "inventories", {"VGPU": {"total": 16}})
            self.theirs[T4] = 0

    def crash(self, _):
        self.store.fuse = self.random.randint(1, 8)
        with contextlib.suppress(Crash):
            self.publish()
        self.restart()

    def outage(self, _):
        side = self.random.choice(("before", "after"))
        setattr(self.proxy, side, lambda method, _: 503 if method == "PUT" else None)
        with contextlib.suppress(AgentError):
            self.publish()
        setattr(self.proxy, side, lambda *_: None)

    def catch_up(self, _=None):
        self.publish()
        self.now += 10
        self.publish()
        fences = self.core.observed.effects.value.fences
        for gpu in self.dead | self.fenced_by_hand:
            assert fences[PciAddress.parse(gpu)].effective
        for gpu in fences:
            assert not self.on_offer(str(gpu))
        self.effective += len(fences)

    def step(self):
        action = self.random.choice(
            (
                *(self.die_or_recover, self.fence_or_unfence, self.other_writer),
                *(self.nova_refreshes, self.crash, self.crash, self.outage, self.catch_up),
            )
        )
        self.now += self.random.choice((0, 1, 20, 5000))
        action(self.random.choice(sorted(CLASSES)))
        for gpu, name in self.providers.items():
            assert self.stock(gpu)["reserved"] >= self.theirs[gpu], action
            assert (THEIRS in self.placement.traits(name)) == (gpu in self.marked), action


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("owner", ["agent", "nova"])
def test_an_effective_fence_holds_and_nothing_of_anothers_is_lost(
    placement, agent, host, proxy, owner, seed, caplog
):
    hosts.add_t4(host, T4)
    for address in (ONE, TWO):
        hosts.add_a100(host, address)
    agent.configure(
        discovery={"sysroot": host.root},
        kubernetes={"enabled": False},
        placement={"owner": owner, "mdev_types": "nvidia-230"},
    )
    world = World(placement, agent, host, proxy, owner, f"{owner}{seed}")
    world.catch_up()
    for _ in range(STEPS):
        world.step()

    for gpu in sorted(world.dead):
        world.die_or_recover(gpu)
    for gpu in sorted(world.fenced_by_hand):
        world.fence_or_unfence(gpu)
    world.catch_up()
    world.now += 86400
    world.catch_up()
    assert world.effective
    for gpu, name in world.providers.items():
        assert UNHEALTHY not in placement.traits(name)
        if f"{name} has changed since" not in caplog.text:
            assert world.stock(gpu)["reserved"] == world.theirs[gpu]
