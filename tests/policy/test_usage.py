"""One table of situations, run against everything that asks whether a GPU may be used."""

import contextlib
import json

import grpc
import pytest

from lab import faults, guests, hosts
from lab.agent import in_process
from lab.fabric.boards import Hgx
from lab.node.stand_in import StandInKubelet
from lab.servers.base import unused_port
from lab.waiting import until
from node_agent.agent.builder import BRIEFLY_SECONDS, SnapshotBuilder
from node_agent.features.koordinator import policy as koordinator
from node_agent.features.vfio.rebinding import bind_as_configured
from node_agent.model.pci import PciAddress
from node_agent.model.usage import Unit
from node_agent.policy.usage import Handout, host_in_use, why_not_give_out

GIVERS = ("pick", "fabric", "plugin", "koordinator", "fleet")
CHANGERS = ("vfio", "onboard", "decommission")
ALL = {*GIVERS, *CHANGERS}


class World:
    """An HGX board whose first GPU is in question, beside a card that the vfio plugin has."""

    def __init__(self, cloud, cli, kubelet, host, name, folder):
        self.cloud, self.cli, self.kubelet, self.host = cloud, cli, kubelet, host
        self.board = Hgx(host, folder / "board")
        self.gpu, other = self.board.addresses[1], hosts.add_a100(host, "0000:e3:00.0").name
        self.agent = cloud.enrol(folder / "agent", name, host.root)
        self.agent.configure(
            fabric=self.board.settings,
            kubelet=kubelet.settings | {"plugins": "vfio", "vfio_gpus": other, "annotate": False},
            health={"grace": 0},
        )
        self.agent.set_guests()
        self.provider = f"{name}_{self.gpu.upper()}"
        assert self.run("sync").status == 0

    def run(self, *arguments):
        return self.cli("--config-file", self.agent.config, *arguments, "--format", "json")

    def allows(self, *arguments):
        done = self.run(*arguments)
        assert done.status in (0, 1, 3), done.err
        return done.status == 0

    def pick(self):
        return self.allows("topology", "--pick", 1, "--include", self.gpu)

    def fabric(self):
        return self.allows("fabric", "activate", "--size", 8, "--dry-run")

    def koordinator(self):
        with contextlib.closing(in_process(self.agent.config)) as agent:
            minors = {PciAddress.parse(self.gpu): 0}
            devices = koordinator.wanted(
                agent.scanner.reread(allocations=True), [], "", minors
            ).devices
        return next(each["health"] for each in devices if each["id"] == self.gpu)

    def fleet(self):
        self.run("sync")
        rows = json.loads(self.run("fleet").out)["hosts"]
        (row,) = (r for r in rows if r["host"] == self.agent.name and r["gpus"]["total"] == 8)
        self.counts = row["gpus"]
        return row["gpus"]["free"] == 8

    def vfio(self):
        self.host.bind(self.gpu, "nvidia")
        allowed = self.allows("vfio", "bind", self.gpu, "--dry-run")
        self.host.bind(self.gpu, "vfio-pci")
        return allowed

    def onboard(self):
        checks = json.loads(self.run("onboard").out)["checks"]
        (check,) = (c for c in checks if (c["name"], c["device"]) == ("vfio_group", self.gpu))
        assert check["result"] == "pass"
        return "was not opened" not in check["message"]

    def decommission(self):
        return self.allows("decommission", "--dry-run")

    def plugin(self):
        self.agent.configure(kubelet={"vfio_gpus": self.gpu})
        with self.agent.running():
            plugin = self.kubelet.plugin("gpu.c5c3.io/10de_2335")
            until(lambda: self.agent.api.metric("publisher_up", publisher="placement") is not None)
            self.agent.api.call("POST", "/v1/sync")
            try:
                return bool(plugin.allocate(self.gpu))
            except grpc.RpcError:
                return False


def free(world):
    pass


def a_running_guest(world):
    world.agent.set_guests(guests.domain("g", world.gpu))


def a_guest_that_is_shut_off(world):
    world.agent.set_guests(guests.domain("g", world.gpu, running=False))


def a_guests_mdev_on_an_unknown_card(world):
    world.agent.set_guests(guests.domain("g", hosts.MDEV, running=False))


def a_pod(world):
    world.kubelet.pods["p"] = "example.org/an-earlier-name", [world.gpu]


def an_allocation_without_a_domain(world):
    world.cloud.placement.allocate(world.provider, CUSTOM_PCI_10DE_2335=1)


def a_process(world):
    world.host.write(world.gpu, enable=1)


def a_fence(world):
    assert world.allows("fence", world.gpu, "--reason", "fan")


def a_fault_under_fencing_report(world):
    world.agent.configure(health={"fencing": "report"})
    faults.log_xid(world.host, world.gpu, 48)


def a_corrupt_state(world):
    a_fence(world)
    for path in world.agent.state_path.glob("state.*"):
        path.write_text("{")


def libvirt_down(world):
    world.agent.config.with_name("node.xml").unlink()


def the_kubelet_not_answering(world):
    world.agent.configure(kubelet={"pod_resources_socket": world.host.root / "absent.sock"})


def placement_down(world):
    world.agent.configure(placement={"endpoint": f"http://127.0.0.1:{unused_port()}"})


# Who may still go on, and what `fleet` counts the card as.
TABLE = {
    free: (ALL, "free"),
    a_running_guest: (set(), "used"),
    a_guest_that_is_shut_off: (set(), "used"),
    # It cannot be on a card that is on VFIO, but it can be on one that is about to be unbound.
    a_guests_mdev_on_an_unknown_card: ({*GIVERS, "onboard"}, "free"),
    # Koordinator keeps track of pods by itself, and cannot tell a pod's process from another.
    a_pod: ({"koordinator"}, "used"),
    an_allocation_without_a_domain: (set(), "used"),
    # So it is with the kubelet. And a card that is to be bound is not open through VFIO.
    a_process: ({"koordinator", "plugin", "vfio"}, "used"),
    a_fence: (set(CHANGERS), "fenced"),
    # It stays schedulable, and nothing that chooses a card takes it.
    a_fault_under_fencing_report: ({"plugin", "fleet", "vfio", "decommission"}, "free"),
    # The lost fence's reservation now counts as someone else's, which stops a decommission.
    a_corrupt_state: ({"vfio", "onboard"}, "unknown"),
    libvirt_down: ({"koordinator"}, "unknown"),
    # The kubelet itself knows its pods.
    the_kubelet_not_answering: ({"plugin", "koordinator"}, "unknown"),
    # What Placement does not hand out goes on.
    placement_down: ({"plugin", "koordinator", "fleet"}, "free"),
}


@pytest.fixture
def world(cloud, cli, host, name, tmp_path):
    with StandInKubelet(tmp_path / "kubelet") as kubelet:
        yield World(cloud, cli, kubelet, host, name, tmp_path)


@pytest.mark.parametrize("situation", TABLE, ids=lambda each: each.__name__)
@pytest.mark.slow
def test_every_consumer_gets_the_same_answer(world, situation):
    expected, counted_as = TABLE[situation]
    situation(world)
    # Those that write come last, so that the others meet the situation as it was made.
    order = ("pick", "fabric", "koordinator", "vfio", "decommission", "fleet", "onboard", "plugin")
    assert {each for each in order if getattr(world, each)()} == expected
    assert world.counts[counted_as] >= 1
    assert bool(world.counts["fenced"]) == (counted_as == "fenced")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_text("{"),
        lambda path: path.write_text('{"version": 99}'),
        lambda path: path.unlink(),
        lambda path: (path.unlink(), path.mkdir()),
    ],
    ids=["corrupt", "newer", "lost", "unreadable"],
)
def test_a_state_that_cannot_be_read_means_that_the_fences_are_unknown(world, spoil):
    a_fence(world)
    assert json.loads(world.run("discover").out)["gpu"]["fencesKnown"]
    for path in world.agent.state_path.glob("state.*"):
        spoil(path)
    found, picked = world.run("discover"), world.run("topology", "--pick", 1)
    assert (found.status, json.loads(found.out)["gpu"]["fencesKnown"]) == (0, False)
    assert (picked.status, json.loads(picked.out)["picked"]) == (1, [])
    assert all("The fences are unknown" in each.err for each in (found, picked))
    assert "fence unknown" in world.cli("--config-file", world.agent.config, "discover").out


def test_a_fleet_names_the_unhealthy_gpus_that_are_still_schedulable(world):
    a_fault_under_fencing_report(world)
    world.run("sync")
    assert json.loads(world.run("fleet").out)["unhealthyButSchedulable"][world.agent.name] == 1


def test_a_source_that_is_briefly_away_keeps_its_last_value(world):
    now = [1e9]
    with contextlib.closing(in_process(world.agent.config)) as agent:
        agent.scanner.builder = SnapshotBuilder(lambda: agent.settings, clock=lambda: now[0])
        unit = Unit((PciAddress.parse(world.gpu),))

        def answers():
            snapshot = agent.scanner.scan()
            may_change = not host_in_use(snapshot, with_placement=False)
            return not why_not_give_out(snapshot.usage, unit, Handout.PARTITION), may_change

        assert answers() == (True, True)
        libvirt_down(world)
        assert answers() == (True, False)
        now[0] += BRIEFLY_SECONDS
        assert answers() == (False, False)


def test_a_boot_binding_waits_for_no_placement_and_no_allocation_of_the_whole_card(world):
    an_allocation_without_a_domain(world)
    world.host.bind(world.gpu, "nvidia")
    for _ in range(2):
        with contextlib.closing(in_process(world.agent.config)) as agent:
            assert bind_as_configured(agent, PciAddress.parse(world.gpu)).changes
        placement_down(world)
