"""Seeded histories of every fence source, of crashes, losses, guests and other writers.

They run on a real Placement of each generation.
"""

import contextlib
import json
import random

import pytest

from lab import faults, hosts
from lab.agent import Agent, in_process
from lab.servers.proxy import Proxy
from node_agent.agent import fencing, sync
from node_agent.agent.builder import SnapshotBuilder
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import FENCE_ANNOTATION
from node_agent.state.store import DiskStore

T4, ONE, TWO = "0000:3b:00.0", "0000:b1:00.0", "0000:ca:00.0"
CLASSES = {T4: "VGPU", ONE: "CUSTOM_PCI_10DE_20F1", TWO: "CUSTOM_PCI_10DE_20F1"}
UNHEALTHY, THEIRS = "CUSTOM_GPU_UNHEALTHY", "CUSTOM_RACK_7"
NOVA_CONF = """\
[devices]
enabled_mdev_types = nvidia-230
[pci]
report_in_placement = true
device_spec = {"vendor_id": "10de", "product_id": "20f1"}
"""
ROUNDS = 3


class Crash(BaseException):
    pass


class CrashingStore(DiskStore):
    """Dies just before or just after a write of the state, and so between any two steps."""

    fuse = -1

    @contextlib.contextmanager
    def update(self, urgent=False):
        with super().update(urgent) as state:
            yield state
            self._burn()
        self._burn()

    def _burn(self):
        self.fuse -= 1
        if self.fuse == 0:
            raise Crash


class World:
    """A host, its cloud, and a model of why each card must be out of scheduling."""

    def __init__(self, placement, kubernetes, agent, host, proxy, owner, seed):
        self.placement, self.kubernetes, self.proxy = placement, kubernetes, proxy
        self.agent, self.host, self.owner = agent, host, owner
        self.random, self.now = random.Random(seed), 1_800_000_000.0
        self.providers = {gpu: f"{agent.name}_{gpu.upper()}" for gpu in (ONE, TWO)}
        self.providers[T4] = f"{agent.name}_pci_0000_3b_00_0"
        self.ports = {ONE: "b0:01", TWO: "b0:02"}
        self.causes = {gpu: set() for gpu in CLASSES}
        self.marked, self.guests, self.sources_seen = set(), {}, set()
        self.theirs = dict.fromkeys(CLASSES, 0)
        for gpu in CLASSES:
            self.plug(gpu)
        faults.boot(host)
        if owner == "nova":
            placement.create(agent.name, VCPU=8)
            for gpu, name in self.providers.items():
                placement.create(name, agent.name, **{CLASSES[gpu]: 16 if gpu == T4 else 1})
        self.restart()

    def plug(self, gpu):
        if gpu == T4:
            hosts.add_t4(self.host, gpu)
        else:
            under = hosts.add_ports(self.host, self.ports[gpu])
            self.host.add(gpu, "10de:20f1", driver="vfio-pci", under=under)

    def restart(self):
        if hasattr(self, "core"):
            self.core.close()
        self.core = core = in_process(self.agent.config, dry_run=False, publishes=True)
        core.scanner.store = self.store = CrashingStore(self.agent.state_path, str(self.host.root))
        core.scanner.builder = SnapshotBuilder(lambda: core.settings, clock=lambda: self.now)

    def publish(self):
        for failure in self.core.reconcile().changes.errors:
            raise failure.error()

    def stock(self, gpu):
        return self.placement.inventories(self.providers[gpu])[CLASSES[gpu]]

    def on_offer(self, gpu):
        return self.providers[gpu] in self.placement.candidates(
            self.agent.name, f"{CLASSES[gpu]}:1"
        )

    def having(self, cause):
        return [gpu for gpu, causes in self.causes.items() if cause in causes]

    def toggle(self, gpu, cause):
        self.causes[gpu] ^= {cause}
        return cause in self.causes[gpu]

    # The fence sources

    def death(self, gpu):
        if "finding" in self.causes[gpu]:
            return
        if self.toggle(gpu, "death"):
            self.random.choice((faults.fall_off_bus, type(self.host).remove))(self.host, gpu)
        elif (self.host.devices / gpu).exists():
            faults.answer_again(self.host, gpu)
        else:
            self.plug(gpu)

    def command(self, gpu):
        if self.toggle(gpu, "command"):
            fencing.fence.run(self.core, fencing.FenceArguments(gpu, "by hand"))
        else:
            fencing.unfence.run(self.core, fencing.UnfenceArguments(gpu))

    def xid(self, gpu):
        if "xid" not in self.causes[gpu]:
            faults.log_xid(self.host, gpu, 48)
            self.toggle(gpu, "xid")
        elif "death" not in self.causes[gpu]:
            self.publish()
            fencing.unfence.run(self.core, fencing.UnfenceArguments(gpu, clear_faults=True))
            self.causes[gpu] -= {"xid", "command"}

    def annotation(self, gpu):
        self.toggle(gpu, "annotation")
        fences = json.dumps(dict.fromkeys(self.having("annotation"), "x"))
        self.kubernetes.annotate(self.agent.name, FENCE_ANNOTATION, fences)

    def vendor(self, gpu):
        self.toggle(gpu, "vendor")
        device = {"vendor": "x", "model": "y", "minor": "0", "status": {"healthy": False}}
        sick = [device | {"uuid": at, "topology": {"busID": at}} for at in self.having("vendor")]
        (self.agent.config.parent / "vendors/x.json").write_text(json.dumps(sick))

    def finding(self, gpu):
        gpu = ONE if gpu == T4 else gpu
        if "death" not in self.causes[gpu]:
            names = ("iommu_group", "hidden")[:: 1 if self.toggle(gpu, "finding") else -1]
            (self.host.path(gpu) / names[0]).rename(self.host.path(gpu) / names[1])

    # The ways in which a fence could be lost

    def cut_state_short(self, _):
        self.catch_up()
        path = self.agent.state_path / self.random.choice(("state.json", "state.copy"))
        path.write_bytes(path.read_bytes()[: self.random.randrange(500)])
        self.restart()
        self.catch_up()

    def full_disk(self, gpu):
        (self.agent.state_path / "state.new").symlink_to("/dev/full")
        self.command(gpu)
        self.restart()
        self.catch_up()
        (self.agent.state_path / "state.new").unlink()

    def withdraw(self, _):
        self.catch_up()
        assert not sync.withdraw.run(self.core, sync.WithdrawArguments()).errors
        self.assert_closed()
        self.publish()

    def force(self, gpu):
        self.catch_up()
        if self.causes[gpu] - {"command"}:
            assert fencing.unfence.run(self.core, fencing.UnfenceArguments(gpu, force=True)).errors
            self.causes[gpu].discard("command")
            self.assert_closed()

    def exclude(self, _):
        self.catch_up()
        for ids in ("10de:20f1", None):
            self.agent.configure(discovery={"exclude": ids})
            self.restart()
            self.publish()
            self.assert_closed()
        # The agent deletes its own providers of an excluded card, with others' traits on them.
        self.marked = {g for g in self.marked if THEIRS in self.placement.traits(self.providers[g])}

    def renumber(self, _):
        """Reboot, after which each of the two like cards has the other's address."""
        if (self.causes[ONE] | self.causes[TWO]) - {"command", "xid"}:
            return
        self.catch_up()
        for each in (self.ports, self.causes):
            each[ONE], each[TWO] = each[TWO], each[ONE]
        for step in (self.host.remove, self.plug):
            step(ONE), step(TWO)
        faults.boot(self.host)
        self.catch_up()

    # The rest of the world

    def guest(self, gpu):
        if gpu in self.guests:
            self.placement.call("DELETE", self.guests.pop(gpu))
        elif self.on_offer(gpu):
            self.guests[gpu] = self.placement.allocate(self.providers[gpu], **{CLASSES[gpu]: 1})

    def other_writer(self, gpu):
        name, stock = self.providers[gpu], self.stock(gpu)
        self.placement.set_traits(name, self.placement.traits(name) | {THEIRS})
        self.marked.add(gpu)
        # A reservation that equals the agent's own leaves no trace in Placement.
        trees = self.store.read().trees.values()
        uuid = self.placement.find(name)["uuid"]
        own = {n for t in trees for ns in t.reserved_to.get(uuid, {}).values() for n in ns}
        choices = sorted(set(range(stock["total"] + 1)) - own)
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
        setattr(self.proxy, side, lambda method, _: 503 if method != "GET" else None)
        with contextlib.suppress(AgentError):
            self.publish()
        setattr(self.proxy, side, lambda *_: None)

    def assert_closed(self):
        for gpu, causes in self.causes.items():
            assert not (causes and self.on_offer(gpu)), (gpu, causes)

    def catch_up(self, _=None):
        self.publish()
        self.now += 10
        self.publish()
        self.assert_closed()
        for address, verdict in self.core.scanner.current.health.gpus.items():
            assert verdict.fence_holds or not self.causes[str(address)]
            assert not (verdict.fence_holds and self.on_offer(str(address)))
            self.sources_seen.update(verdict.fence.sources if verdict.fence else ())
        for gpu, path in self.guests.items():
            if not self.theirs[gpu]:
                self.guests[gpu] = self.placement.move(path)

    def play_round(self):
        """Do everything once and the most common things twice, in a random order."""
        actions = [
            *(self.death, self.command, self.xid, self.annotation, self.vendor, self.finding),
            *(self.cut_state_short, self.full_disk, self.withdraw, self.force, self.exclude),
            *(self.renumber, self.other_writer, self.nova_refreshes, self.outage, self.catch_up),
            *(self.guest, self.crash) * 2,
        ]
        for action in self.random.sample(actions, len(actions)):
            self.now += self.random.choice((0, 1, 20, 5000))
            action(self.random.choice(sorted(CLASSES)))
            for gpu, name in self.providers.items():
                assert self.stock(gpu)["reserved"] >= self.theirs[gpu], action
                assert (THEIRS in self.placement.traits(name)) == (gpu in self.marked), action

    def mend(self, *causes):
        for cause in causes:
            for gpu in self.having(cause):
                getattr(self, cause)(gpu)


@pytest.mark.parametrize("generation", ["old_placement", "placement"])
@pytest.mark.parametrize("owner", ["agent", "nova"])
def test_a_fence_holds_traps_nobody_and_takes_nothing_of_anothers(
    request, kubernetes, host, name, tmp_path, owner, generation, caplog
):
    placement = request.getfixturevalue(generation)
    kubernetes.create_hypervisor(name)
    agent = Agent(tmp_path, name, host.root, kubernetes, placement)
    (tmp_path / "vendors").mkdir()
    (tmp_path / "nova.conf").write_text(NOVA_CONF)
    with Proxy(placement) as proxy:
        agent.configure(
            placement={"owner": owner, "endpoint": proxy.url},
            nova={"config_files": tmp_path / "nova.conf"},
            health={"max_fenced": "100%"},
            vendor_files={"directory": tmp_path / "vendors"},
        )
        agent.configure(nova={"version": "2025.2" if generation == "placement" else None})
        world = World(placement, kubernetes, agent, host, proxy, owner, f"{owner} {generation}")
        world.catch_up()
        for _ in range(ROUNDS):
            world.play_round()
            world.mend("death", "finding", "annotation", "vendor")
            world.renumber(None)
        world.mend("xid", "command")
        world.catch_up()
        world.now += 86400
        world.catch_up()
        world.core.close()
    assert world.sources_seen == {"fault", "command", "annotation", "finding"}
    for gpu, provider in world.providers.items():
        assert UNHEALTHY not in placement.traits(provider)
        assert len(placement.consumers(provider)) == (gpu in world.guests)
        if f"{provider} has changed since" not in caplog.text:
            assert world.stock(gpu)["reserved"] == world.theirs[gpu]
