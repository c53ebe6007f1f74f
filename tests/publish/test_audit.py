"""Tests of the findings that need Placement, and of owner = agent with a nova.conf."""

import json

import pytest

from lab import guests, hosts
from lab.waiting import until

A2, A100 = "0000:17:00.0", "0000:b1:00.0"
NOVA_CONF = """\
[database]
connection = mysql://nova:hunter2@db/nova
[pci]
report_in_placement = true
device_spec = {"address": "0000:b1:00.0", "resource_class": "big", "traits": "fast"}
[devices]
enabled_mdev_types = nvidia-746
[mdev_nvidia-746]
device_addresses = 0000:17:00.4,0000:17:00.5
"""


@pytest.fixture
def nova_conf(agent, tmp_path):
    path = tmp_path / "nova.conf"
    path.write_text(NOVA_CONF)
    agent.configure(nova={"config_files": path})
    return path


@pytest.fixture
def nova_tree(nova_conf, placement, beside_nova, name):
    placement.create(name, VCPU=64)
    placement.create(f"{name}_pci_0000_17_00_4", name, VGPU=1)
    placement.create(f"{name}_0000:B1:00.0", name, {"COMPUTE_MANAGED_PCI_DEVICE"}, CUSTOM_BIG=1)


def problems(agent):
    return [(f["code"], f["device"]) for f in agent.findings() if f["severity"] != "info"]


def test_providers_that_are_gone_doubled_or_missing(nova_tree, placement, agent, name):
    assert problems(agent) == []
    placement.create(f"{name}_pci_0000_99_00_0", name, VGPU=4)
    placement.create(f"{name}_0000:17:00.0", name, PGPU=1)
    placement.call("DELETE", placement.path(f"{name}_0000:B1:00.0"))
    writes = placement.agent_writes()
    assert problems(agent) == [
        ("PROVIDER_DEVICE_GONE", "0000:99:00.0"),
        ("PROVIDER_DUPLICATE", A2),
        ("PROVIDER_MISSING", A100),
    ]
    assert placement.agent_writes() == writes


def test_reporting_that_was_turned_off_again(nova_tree, nova_conf, agent):
    nova_conf.write_text(NOVA_CONF.replace("= true", "= false"))
    assert problems(agent)[0] == ("PCI_REPORTING_TURNED_OFF", None)


def test_allocations_against_what_guests_hold(
    cloud, nova_tree, placement, agent, mixed, name, tmp_path
):
    def audit():
        return cloud.conditions(name).get("GPUAuditPassed", {}).get("reason")

    parts = (*guests.node_devices(mixed), guests.domain("a", hosts.MDEV, running=False))
    agent.configure(libvirt={"uri": guests.driver_uri(tmp_path / "node.xml", parts)})
    assert problems(agent) == [("ALLOCATION_MISMATCH", A2)]
    placement.allocate(f"{name}_pci_0000_17_00_4", guests.guest_id("a"), VGPU=1)
    leaked = placement.allocate(f"{name}_0000:B1:00.0", CUSTOM_BIG=1)
    assert problems(agent) == [("ALLOCATION_MISMATCH", A100)]

    agent.configure(discovery={"interval": 0.2})
    agent.command("sync")
    assert audit() == "ALLOCATION_MISMATCH"
    with agent.running():
        cloud.wait_until_synced(name)
        until(lambda: audit() == "Passed")  # The service waits to see whether it is a build.
        placement.call("DELETE", leaked)
        agent.json("sync")
        seen = len(placement.agent_requests())
        until(lambda: len(placement.agent_requests()) > seen + 10)
        assert not [path for _, path in placement.agent_requests()[seen:] if "allocations" in path]


def test_a_placement_that_is_down_is_a_note(nova_tree, agent, proxy):
    proxy.before = lambda *_: 503
    assert problems(agent) == []
    assert "503" in agent.findings()[-1]["message"]


def test_the_service_reports_findings_as_they_come_and_go_and_no_password(
    cloud, nova_tree, nova_conf, agent, name
):
    def audit():
        return cloud.conditions(name).get("GPUAuditPassed", {})

    agent.configure(DEFAULT={"debug": True}, discovery={"interval": 0.2})
    with agent.running():
        until(lambda: audit().get("status") == "True")
        nova_conf.write_text(NOVA_CONF.replace('"fast"}', '"fast"}\n  password = hunter2'))
        until(lambda: audit()["status"] == "False" and "nova.conf:5" in audit()["message"])
        hypervisor = cloud.kubernetes.hypervisor(name)
        nova_conf.write_text(NOVA_CONF)
        until(lambda: audit()["status"] == "True")

    assert hypervisor["status"]["gpu"]["findings"][0]["code"] == "DEVICE_SPEC_INVALID"
    assert "Cleared DEVICE_SPEC_INVALID" in agent.log()
    state = (agent.state_path / "state.json").read_text()
    assert "hunter2" not in json.dumps(hypervisor) + agent.log() + state


def test_the_agents_own_tree_follows_nova_conf(placement, nova_conf, agent, name):
    card = f"{name}_0000:B1:00.0"
    assert "0000:ca:00.0 is not offered" in agent.json("sync")["warnings"][0]
    tree = {
        "0000:B1:00.0": {"CUSTOM_BIG": 1},
        "pci_0000_17_00_4": {"VGPU": 1},
        "pci_0000_17_00_5": {"VGPU": 1},
    }
    assert placement.totals(name) == tree
    assert "CUSTOM_FAST" in placement.traits(card)

    for break_it in (lambda: nova_conf.write_text("[pci]\ndevice_spec = {"), nova_conf.unlink):
        break_it()
        writes = placement.agent_writes()
        done = agent.command("sync")
        assert (done.returncode, placement.agent_writes()) == (2, writes)
        assert "nova.conf" in done.stderr

    placement.put(card, "inventories", {"CUSTOM_BIG": {"total": 1, "reserved": 1}})
    nova_conf.write_text(NOVA_CONF.replace("big", "huge").replace("fast", "slow"))
    agent.json("sync")
    assert placement.totals(name) == tree | {"0000:B1:00.0": {"CUSTOM_HUGE": 1}}
    assert placement.traits(card) & {"CUSTOM_FAST", "CUSTOM_SLOW"} == {"CUSTOM_SLOW"}
    assert placement.inventories(card)["CUSTOM_HUGE"]["reserved"] == 1


def test_a_provider_with_more_than_its_card_can_carry(nova_tree, placement, agent, name):
    placement.put(f"{name}_pci_0000_17_00_4", "inventories", {"VGPU": {"total": 16}})
    assert problems(agent) == [("PROVIDER_OVERSTOCKED", A2)]


def test_a_finding_stands_while_placement_cannot_be_asked(
    cloud, nova_tree, placement, agent, proxy, name
):
    placement.create(f"{name}_pci_0000_99_00_0", name, VGPU=4)
    agent.json("sync")
    proxy.before = lambda *_: 503
    assert agent.command("sync").returncode == 3
    assert cloud.conditions(name)["GPUAuditPassed"]["reason"] == "PROVIDER_DEVICE_GONE"


def test_another_kind_of_server_at_placements_address(agent, proxy):
    proxy.before = lambda *_: 200
    done = agent.command("sync")
    assert done.returncode == 3
    assert "another kind of server" in done.stderr
    assert agent.findings()[-1]["code"] == "PLACEMENT_NOT_CHECKED"


def test_a_card_that_has_gone_is_not_offered_while_nova_conf_is_wrong(
    placement, nova_conf, agent, mixed, name
):
    agent.json("sync")
    nova_conf.write_text("nonsense")
    mixed.remove(A100)
    agent.command("forget", A100)
    assert placement.totals(name).keys() == {"pci_0000_17_00_4", "pci_0000_17_00_5"}
