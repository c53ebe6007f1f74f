"""Fences under a real Nova: ordinary flavors avoid the card, and nothing else is in the way."""

import re

import pytest

from lab import agent as node_agent
from lab import faults, guests, hosts
from lab.agent import Agent
from lab.servers.nova import Nova
from lab.waiting import until

ONE, TWO = "0000:3b:00.0", "0000:5e:00.0"
CHOICES = {"vgpu": ("--vgpu", "all=nvidia-232"), "passthrough": ("--passthrough", "all")}
RESOURCES = {"vgpu": "VGPU:1", "passthrough": "CUSTOM_PCI_10DE_20F1:1"}


class Compute:
    """A host with two cards, its nova-compute and its agent, and a flavor of its name."""

    def __init__(self, nova, placement, host, name, folder, kind):
        self.nova, self.placement, self.host, self.name, self.kind = (
            nova,
            placement,
            host,
            name,
            kind,
        )
        self.add = hosts.add_t4 if kind == "vgpu" else hosts.add_a100
        for address in (ONE, TWO):
            self.add(host, address)
        self.nova_conf = folder / "nova.conf"
        self.agent = agent = Agent(folder / "agent", name, host.root, None, placement)
        agent.configure(
            discovery={"interval": 3600}, health={"grace": 0.2, "hold_down": 1, "interval": 0.2}
        )
        generate = ("--config-file", agent.config, "generate", "nova-conf", *CHOICES[kind])
        # Most sites have their vGPUs in Nova's default class.
        self.nova_conf.write_text(re.sub("mdev_class = .*", "", node_agent.output(*generate)))
        agent.configure(nova={"config_files": self.nova_conf})
        assert nova.start_compute(name, host, [self.nova_conf]) is None
        specs = agent.json("generate", "flavors", *CHOICES[kind])["flavors"][0]["properties"]
        plain = {"resources:VGPU": "1"}
        if kind == "passthrough":
            plain = {"pci_passthrough:alias": specs["pci_passthrough:alias"]}
        request = {"name": name, "vcpus": 1, "ram": 512, "disk": 1}
        flavor_id = nova.call("POST", "/v2.1/flavors", {"flavor": request})["flavor"]["id"]
        nova.call("POST", f"/v2.1/flavors/{flavor_id}/os-extra_specs", {"extra_specs": plain})

    def boot(self):
        return self.nova.boot(self.name, self.name)

    def on_offer(self, card=ONE):
        found = self.placement.candidates(self.name, RESOURCES[self.kind])
        return any(
            each.lower().replace("_", ":").rpartition("0000:")[2][:2] == card[5:7] for each in found
        )

    def let_nova_look(self):
        self.nova.control("set_devices", documents=guests.node_devices(self.host))
        self.nova.control("refresh")

    def restart_nova(self):
        self.nova.control("set_devices", documents=guests.node_devices(self.host))
        assert (
            self.nova.control("compute_restart", name=self.name, files=[str(self.nova_conf)])
            is None
        )
        self.nova.control("refresh")

    def assert_no_errors(self):
        # Nova logs the second once, when it first loads its cache.
        expected = ("NoValidHost", "memcache")
        errors = self.nova.control("logged_errors")
        assert [each for each in errors if not any(word in each for word in expected)] == []


@pytest.mark.parametrize("death", ["off the bus", "vanished"])
@pytest.mark.parametrize("kind", ["passthrough", "vgpu"])
def test_an_ordinary_flavor_avoids_a_dead_gpu_until_it_recovers(
    placement, nova, host, functions_of, name, tmp_path, kind, death
):
    compute = Compute(nova, placement, host, name, tmp_path, kind)
    with compute.agent.running() as process:
        until(lambda: "in sync" in compute.agent.log())
        assert compute.on_offer()
        host.remove(ONE) if death == "vanished" else faults.fall_off_bus(host, ONE)
        until(lambda: "is fenced" in compute.agent.log())
        assert not compute.on_offer()
        process.kill()
    for _ in range(2):
        compute.let_nova_look()
        assert not compute.on_offer()
    # Until the other card is full, and then the dead one is not tried either.
    for _ in range(4 if kind == "vgpu" else 1):
        assert functions_of(compute.boot()) == {TWO}
    assert "No valid host" in compute.boot()["fault"]["message"]

    compute.add(host, ONE) if death == "vanished" else faults.answer_again(host, ONE)
    with compute.agent.running():
        until(lambda: "has no fence" in compute.agent.log() and compute.on_offer())
        compute.let_nova_look()
        assert functions_of(compute.boot()) == {ONE}
    compute.assert_no_errors()


@pytest.mark.parametrize("change", ["gone", "type", "class", "no instances"])
def test_nova_compute_starts_and_updates_beside_the_agents_allocation(
    placement, nova, host, name, tmp_path, change
):
    compute = Compute(nova, placement, host, name, tmp_path, "vgpu")
    provider, conf = f"{name}_pci_0000_3b_00_0", compute.nova_conf
    assert compute.agent.json("fence", ONE, "--reason", "fan")["fence"]["method"] == "allocation"
    if change == "gone":
        host.remove(ONE)
    elif change == "no instances":
        host.write(host.path(ONE) / "mdev_supported_types/nvidia-232", available_instances=0)
    else:
        conf.write_text(
            "[devices]\nenabled_mdev_types = nvidia-230\n[mdev_nvidia-230]\n"
            f"device_addresses = {ONE},{TWO}\n"
            + ("mdev_class = CUSTOM_SMALL\n" if change == "class" else "")
        )
    if change in ("gone", "type"):  # These need no agent.
        compute.restart_nova()
    with compute.agent.running():
        if change in ("class", "no instances"):
            until(lambda: not placement.consumers(provider))
            compute.restart_nova()
        if change == "no instances":
            assert placement.find(provider) is None
        else:
            kind = "CUSTOM_SMALL" if change == "class" else "VGPU"
            assert placement.inventories(provider)[kind]["total"] == (4 if change == "gone" else 16)
            until(lambda: provider not in placement.candidates(name, f"{kind}:1"), timeout=10)
    compute.assert_no_errors()


@pytest.fixture(scope="module")
def old_nova(old_placement, tmp_path_factory):
    with Nova(tmp_path_factory.mktemp("old-nova"), old_placement) as running:
        yield running


@pytest.mark.xdist_group("old placement")
@pytest.mark.parametrize("kind", ["passthrough", "vgpu"])
def test_a_guest_on_a_fenced_card_is_moved_away(
    old_placement, old_nova, host, name, tmp_path, kind
):
    compute = Compute(old_nova, old_placement, host, name, tmp_path, kind)
    server = compute.boot()
    assert server["status"] == "ACTIVE", server.get("fault")
    assert old_nova.start_compute(f"{name}-b", host, [compute.nova_conf], beside=True) is None
    with compute.agent.running():
        for card in (ONE, TWO):
            compute.agent.json("fence", card, "--reason", "fan")
        assert old_nova.migrate(server)["OS-EXT-SRV-ATTR:host"] == f"{name}-b"
        children = old_placement.names(name)[1:]
        until(
            lambda: all(len(old_placement.consumers(each)) <= (kind == "vgpu") for each in children)
        )
        until(lambda: not (compute.on_offer(ONE) or compute.on_offer(TWO)), timeout=10)
        assert "No valid host" in compute.boot()["fault"]["message"]
    compute.assert_no_errors()
