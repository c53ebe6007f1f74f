"""A fence keeps every flavor off its card, traps no guest, and is never in Nova's way."""

import concurrent.futures
import shutil
import time

import pytest
import requests

from lab import hosts
from lab.agent import Agent
from lab.servers.proxy import HANG_UP, Proxy
from lab.waiting import until

T4, A100, L40S = "0000:3b:00.0", "0000:b1:00.0", "0000:5e:00.0"
WHOLE, VFS = "CUSTOM_PCI_10DE_20F1", "CUSTOM_PCI_10DE_26B9"
NOVA_CONF = """\
[devices]
enabled_mdev_types = {kind}
[mdev_{kind}]
device_addresses = 0000:3b:00.0
mdev_class = {mdev_class}
[pci]
report_in_placement = true
device_spec = {{"address": "0000:b1:00.0"}}
device_spec = {{"address": {{"bus": "5e", "function": "[4-7]"}}, "managed": "no"}}
{more}
"""


class Tree:
    """A host with an mdev parent, a whole card and a card with VFs, and their providers."""

    def __init__(self, placement, host, name, folder, owner, kubernetes=None):
        hosts.add_t4(host, T4)
        hosts.add_a100(host, A100)
        for vf in hosts.add_l40s(host, L40S, 4):
            host.add_vendor_vfio(vf, hosts.L40S_TYPES, current=1150)
        self.placement, self.name, self.nova_conf = placement, name, folder / "nova.conf"
        self.providers = {
            T4: (f"{name}_pci_0000_3b_00_0", "VGPU", 4),
            A100: (f"{name}_{A100.upper()}", WHOLE, 1),
            L40S: (f"{name}_{L40S.upper()}", VFS, 4),
        }
        if owner == "nova":
            placement.create(name, VCPU=64)
            for gpu, (provider, kind, total) in self.providers.items():
                traits = ["COMPUTE_MANAGED_PCI_DEVICE"] * (gpu != T4)
                placement.create(provider, name, traits, **{kind: total})
        if kubernetes:
            kubernetes.create_hypervisor(name)
        self.configure_nova()
        self.agent = Agent(folder / "agent", name, host.root, kubernetes, placement)
        self.agent.configure(
            placement={"owner": owner},
            nova={"config_files": self.nova_conf},
            discovery={"interval": 3600},
            health={"interval": 3600},
        )
        self.agent.json("sync")

    def configure_nova(self, kind="nvidia-232", mdev_class="VGPU", more=""):
        self.nova_conf.write_text(NOVA_CONF.format(kind=kind, mdev_class=mdev_class, more=more))

    def allocate(self, gpu):
        provider, kind, _ = self.providers[gpu]
        return self.placement.allocate(provider, **{kind: 1})

    def is_open(self, gpu, kind=None):
        """To a flavor that asks for nothing but the resource."""
        return bool(self.placement.candidates(self.name, f"{kind or self.providers[gpu][1]}:1"))

    def nova_sets(self, **totals):
        stock = {kind: {"total": total, "max_unit": total} for kind, total in totals.items()}
        self.placement.put(self.providers[T4][0], "inventories", stock)

    def fence(self, gpu):
        return self.agent.json("fence", gpu, "--reason", "fan")["fence"]


@pytest.fixture
def tree(placement, host, name, tmp_path):
    return Tree(placement, host, name, tmp_path, "nova")


def test_the_old_placement_traps_a_guest_behind_a_whole_reservation(old_placement, name):
    old_placement.create(name, VGPU=4)
    guest = old_placement.allocate(name, VGPU=1)
    old_placement.put(name, "inventories", {"VGPU": {"total": 4, "reserved": 4}})
    with pytest.raises(requests.HTTPError, match="409"):
        old_placement.move(guest)


@pytest.mark.parametrize("owner", ["agent", "nova"])
def test_guests_can_leave_and_nobody_takes_their_place(old_placement, host, name, tmp_path, owner):
    tree = Tree(old_placement, host, name, tmp_path, owner)
    guests = {gpu: tree.allocate(gpu) for gpu in tree.providers}
    with tree.agent.running():
        for gpu in guests:
            assert tree.agent.api.call("PUT", f"/v1/fences/{gpu}", {"reason": "fan"}).status == 200
        assert not any(map(tree.is_open, guests))
        for guest in guests.values():
            old_placement.call("DELETE", old_placement.move(guest))
        until(lambda: not any(map(tree.is_open, guests)), timeout=10)
        for gpu in guests:
            assert tree.agent.api.call("DELETE", f"/v1/fences/{gpu}").status == 200
    for provider, kind, _ in tree.providers.values():
        assert old_placement.inventories(provider)[kind]["reserved"] == 0
        assert old_placement.consumers(provider) == set()


def test_all_is_reserved_only_while_the_release_is_known_to_allow_it(placement, tree):
    def reserved():
        return placement.inventories(tree.providers[L40S][0])[VFS]["reserved"]

    guest = tree.allocate(L40S)
    tree.agent.configure(nova={"version": "2025.2"})
    tree.fence(L40S)
    assert reserved() == 4
    placement.move(guest)
    tree.agent.configure(nova={"version": "2025.1"})
    tree.agent.json("sync")
    assert reserved() == 3
    tree.agent.json("unfence", L40S)
    assert reserved() == 0


def test_the_agents_allocation_outlasts_novas_refresh_and_is_no_guest(tree):
    assert tree.fence(T4)["method"] == "allocation"
    tree.nova_sets(VGPU=4)
    assert not tree.is_open(T4)
    assert tree.agent.json("sync")["changes"] == []
    assert "ALLOCATION_MISMATCH" not in [each["code"] for each in tree.agent.findings()]


@pytest.mark.slow
def test_the_allocation_makes_way_for_nova(placement, tree, host):
    provider = tree.providers[T4][0]
    with tree.agent.running():
        tree.fence(T4)
        tree.configure_nova("nvidia-230", "CUSTOM_SMALL")
        until(lambda: not placement.consumers(provider), timeout=10)
        assert not tree.is_open(T4)
        placement.call("PUT", "/resource_classes/CUSTOM_SMALL")
        tree.nova_sets(CUSTOM_SMALL=16)
        until(lambda: placement.consumers(provider), timeout=10)
        assert not tree.is_open(T4, "CUSTOM_SMALL")

        # With nothing left to create, Nova deletes the provider.
        host.write(host.path(T4) / "mdev_supported_types/nvidia-230", available_instances=0)
        until(lambda: not placement.consumers(provider), timeout=10)
        assert not tree.is_open(T4, "CUSTOM_SMALL")


@pytest.mark.parametrize("may_reshape", [True, False])
def test_a_parent_that_returns_goes_from_reserved_to_allocated(placement, tree, host, may_reshape):
    host.remove(T4)
    assert tree.fence(T4)["method"] == "reserved"
    hosts.add_t4(host, T4)
    was_open = []
    with Proxy(placement) as proxy:
        proxy.headers["X-Roles"] = "service" if may_reshape else "admin"
        proxy.after = lambda *_: was_open.append(tree.is_open(T4))
        tree.agent.configure(placement={"endpoint": proxy.url})
        assert tree.fence(T4)["method"] == "allocation"
        assert (any(was_open), was_open[-1]) == (not may_reshape, False)

        # As in a reboot, after which Nova may be the first to see the parent again.
        host.remove(T4)
        assert tree.fence(T4)["method"] == "allocation"
    tree.nova_sets(VGPU=4)
    assert not tree.is_open(T4)


def test_the_allocation_goes_when_max_instances_takes_providers_away(
    placement, host, name, tmp_path
):
    vfs = hosts.add_a2(host, "0000:17:00.0", 4)
    providers = [f"{name}_pci_{vf.replace(':', '_').replace('.', '_')}" for vf in vfs]
    placement.create(name, VCPU=64)
    for provider in providers[1:]:
        placement.create(provider, name, VGPU=1)
    agent, nova_conf = Agent(tmp_path, name, host.root, None, placement), tmp_path / "nova.conf"
    agent.configure(nova={"config_files": nova_conf})
    for limit, method in ((3, "allocation"), (2, "reserved")):
        nova_conf.write_text(
            "[devices]\nenabled_mdev_types = nvidia-746\n"
            f"[mdev_nvidia-746]\nmax_instances = {limit}\n"
        )
        assert agent.json("fence", vfs[0], "--reason", "fan")["fence"]["method"] == method
        assert bool(placement.consumers(providers[1])) == (method == "allocation")
        assert placement.candidates(name, "VGPU:1") == []


@pytest.mark.parametrize(
    "unknown", [{"nova": {"config_files": None}}, {"discovery": {"exclude": "10de:1eb8"}}]
)
def test_the_allocation_goes_if_novas_next_step_is_in_doubt(placement, tree, host, unknown):
    tree.fence(T4)
    tree.agent.configure(**unknown)
    host.write(host.path(T4) / "mdev_supported_types/nvidia-232", available_instances=0)
    tree.agent.json("sync")
    assert (placement.consumers(tree.providers[T4][0]), tree.is_open(T4)) == (set(), False)


def test_a_leftover_mdev_provider_does_not_fence_a_card_that_is_passed_through(tree):
    tree.nova_conf.write_text(f'[pci]\ndevice_spec = {{"address": "{T4}"}}\n')
    done = tree.agent.command("fence", T4, "--reason", "fan")
    assert (done.returncode, "still schedulable" in done.stderr) == (1, True)


def test_a_lost_state_leaves_the_allocation_until_force(tree):
    tree.fence(T4)
    shutil.rmtree(tree.agent.state_path)
    tree.agent.json("sync")
    assert ("--force" in tree.agent.command("unfence", T4).stderr, tree.is_open(T4)) == (
        True,
        False,
    )
    tree.agent.json("unfence", T4, "--force")
    assert tree.is_open(T4)


def test_a_decommission_takes_the_allocation_along(placement, tree, name):
    tree.fence(T4)
    tree.agent.set_guests()
    placement.set_traits(name, placement.traits(name) | {"COMPUTE_STATUS_DISABLED"})
    tree.agent.json("decommission")
    assert placement.consumers(tree.providers[T4][0]) == set()


@pytest.mark.parametrize("cause", ["report_in_placement", "pci_in_placement = false"])
def test_a_fence_that_cannot_hold_is_never_called_one(cloud, host, name, tmp_path, cause):
    tree = Tree(cloud.placement, host, name, tmp_path, "nova", cloud.kubernetes)
    agent = tree.agent
    agent.set_guests()
    if cause == "report_in_placement":
        tree.nova_conf.write_text(tree.nova_conf.read_text().replace(f"{cause} = true", ""))
        for gpu in (A100, L40S):
            cloud.placement.call("DELETE", cloud.placement.path(tree.providers[gpu][0]))
    else:
        tree.configure_nova(more=f"[filter_scheduler]\n{cause}")
    with agent.running():
        done = agent.command("fence", A100, "--reason", "fan")
        until(lambda: cloud.events(name))
        assert agent.api.metric("gpu_fenced", pci_address=A100) == 0
        assert agent.api.metric("gpu_fence_effective", pci_address=A100) == 0
    assert (done.returncode, cause in done.stderr) == (1, True)
    (event,) = cloud.events(name)
    for text in (
        *(done.stderr, agent.log(), agent.command("discover").stdout),
        *(agent.command("doctor").stdout, cloud.conditions(name)["GPUHealthy"]["message"]),
        f"{event['reason']} {event['message']}",
    ):
        assert "still schedulable" in text
        assert "fenced" not in text.lower().replace("cannot be fenced", "")
    assert "fenced" not in cloud.gpu(name, A100)
    assert agent.json("topology")["states"] == ["free", "free", "unfit"]
    assert agent.json("fleet")["unhealthyButSchedulable"][name] == 1


@pytest.mark.slow
def test_eight_cards_are_fenced_at_once_through_a_slow_placement(
    placement, agent, host, proxy, name
):
    cards = [f"0000:{bus:02x}:00.0" for bus in range(0x20, 0x28)]
    for address in cards:
        hosts.add_a100(host, address)
    agent.configure(discovery={"sysroot": host.root})
    agent.json("sync")
    proxy.before = lambda *_: time.sleep(0.3)

    def fence(address):
        return agent.api.call("PUT", f"/v1/fences/{address}", {"reason": "fan"}).status

    with agent.running(), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fence, cards)) == [200] * 8
    assert placement.candidates(name, f"{WHOLE}:1") == []


@pytest.mark.parametrize("gpu", [A100, T4, L40S])
def test_a_card_that_has_vanished_is_not_schedulable_once_nova_has_dropped_it(
    placement, host, name, tmp_path, gpu
):
    def fence():
        (found,) = tree.agent.json("discover")["gpu"]["fences"]
        return found

    tree = Tree(placement, host, name, tmp_path, "nova")
    tree.agent.configure(health={"grace": 0})
    host.remove(gpu)
    tree.agent.json("sync")
    placement.call("DELETE", placement.path(tree.providers[gpu][0]))
    tree.agent.json("sync")
    assert (fence()["effective"], "no provider" in fence()["dependsOn"]) == (True, True)

    # A scheduler that does not ask Placement may still pick it from Nova's own list.
    tree.configure_nova(more="[filter_scheduler]\npci_in_placement = false")
    tree.agent.json("sync")
    assert fence()["effective"] is (gpu == T4)


@pytest.mark.parametrize("gpu", [A100, T4])
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("kind", ["GET", "PUT"])
def test_a_closed_connection_is_no_outage(placement, host, name, tmp_path, gpu, moment, kind):
    def hang_up(method, path):
        if method == kind and not closed:
            closed.append(path)
            return HANG_UP
        return None

    tree = Tree(placement, host, name, tmp_path, "nova")
    with Proxy(placement) as proxy:
        tree.agent.configure(placement={"endpoint": proxy.url})
        setattr(proxy, moment, hang_up)
        closed = []
        assert tree.agent.json("fence", gpu, "--reason", "fan")["fence"]["effective"]
        assert (len(closed), tree.is_open(gpu)) == (1, False)
        closed.clear()
        tree.agent.json("unfence", gpu)
        assert (len(closed), tree.is_open(gpu)) == (1, True)


def test_a_fences_answer_has_only_its_own_cards_changes(placement, host, name, tmp_path):
    tree = Tree(placement, host, name, tmp_path, "nova")
    placement.set_traits(tree.providers[T4][0], [])  # The same pass puts those back.
    changes = tree.agent.json("fence", A100, "--reason", "fan.")["changes"]
    assert [change["subject"] for change in changes] == [tree.providers[A100][0]]
    assert placement.traits(tree.providers[T4][0])
    (fenced,) = (found for found in tree.agent.findings() if found["code"] == "GPU_FENCED")
    assert fenced["message"].endswith(": fan.")


def test_a_drained_and_disabled_host_has_no_allocation_that_would_outlive_its_service(
    placement, host, name, tmp_path
):
    tree = Tree(placement, host, name, tmp_path, "nova")

    def allocations():
        return placement.get(placement.path(tree.providers[T4][0], "allocations"))["allocations"]

    tree.agent.json("fence", T4, "--reason", "fan")
    for traits, count in (([], 1), (["COMPUTE_STATUS_DISABLED"], 0), ([], 1)):
        placement.set_traits(name, traits)
        tree.agent.json("sync")
        assert (len(allocations()), tree.is_open(T4)) == (count, False)
