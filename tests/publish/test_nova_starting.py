"""The service beside a nova-compute that is only just starting. The tests play Nova's part."""

import time

from lab.hosts import MDEV, MIXED_TRAITS
from lab.waiting import until
from node_agent.model.provider import Inventory, Provider
from node_agent.publish.placement.nova_start import NovaStart

NOVA_CONF = '[pci]\nreport_in_placement = true\ndevice_spec = {"address": "0000:b1:00.0"}\n'


def test_it_waits_quietly_stays_out_of_novas_way_and_then_sets_the_traits_at_once(
    cloud, placement, beside_nova, mixed, name, tmp_path
):
    (tmp_path / "nova.conf").write_text(NOVA_CONF)
    beside_nova.configure(nova={"config_files": tmp_path / "nova.conf"})
    beside_nova.configure(discovery={"interval": 3600})
    mixed.remove_mdev(MDEV)
    beside_nova.command("fence", "0000:b1:00.0", "--reason", "fan")
    with beside_nova.running():
        until(lambda: "no root provider" in beside_nova.log())
        root = placement.create(name)

        def reads():
            return placement.agent_requests().count(("GET", f"/resource_providers/{root}/traits"))

        until(reads)
        time.sleep(0.5)
        assert placement.find(name)["generation"] == 0
        managed = {"COMPUTE_MANAGED_PCI_DEVICE"}
        placement.create(f"{name}_0000:B1:00.0", name, managed, CUSTOM_PCI_10DE_20F1=1)
        placement.put(name, "inventories", {"VCPU": {"total": 64}})
        placement.set_traits(name, {"COMPUTE_NODE"})
        until(lambda: placement.traits(name) >= MIXED_TRAITS, timeout=20)
        until(lambda: cloud.fences(name)["0000:b1:00.0"]["effective"])
    alarms = [line for line in beside_nova.log().splitlines() if " INFO " not in line]
    assert [line for line in alarms if "is fenced until" not in line] == []


def test_doctor_has_one_finding_for_a_missing_root(beside_nova, tmp_path):
    (tmp_path / "nova.conf").write_text(NOVA_CONF + 'device_spec = {"address": "0000:ca:00.0"}\n')
    beside_nova.configure(nova={"config_files": tmp_path / "nova.conf"})
    (found,) = (f for f in beside_nova.findings() if f["code"] == "PROVIDER_MISSING")
    assert (found["device"], "Restart" in found["remedy"]) == (None, False)


def test_it_looks_ever_more_seldom_and_not_at_all_once_nothing_is_missing():
    start = NovaStart()
    start.note_missing({"root"}, now=0)
    assert [start.pause(now) for now in (1, 100, 3000)] == [1, 2, 60]
    assert (start.is_overdue(299), start.is_overdue(301)) == (False, True)
    start.note_missing({"root", "card"}, now=3000)
    assert start.pause(3001) == 1
    start.note_missing((), now=3002)
    assert start.pause(3003) is None


def test_a_provider_that_nova_never_fills_is_left_alone_only_for_a_while():
    root = Provider("r", "hv", None, 1, frozenset({"X"}), {"VCPU": Inventory(8, 8)})
    start, tree = NovaStart(), {"r": root, "c": Provider("c", "hv_card", "r")}
    assert start.being_built({"r": root}, now=0) == set()
    assert [start.being_built(tree, now) for now in (1, 30, 32)] == [{"c"}, {"c"}, set()]


def test_a_fence_waits_until_nova_has_filled_its_provider(cloud, beside_nova, placement, name):
    parent = f"{name}_pci_0000_17_00_4"
    beside_nova.command("fence", "0000:17:00.0", "--reason", "fan")
    with beside_nova.running():
        until(lambda: placement.agent_requests())
        beside_nova.command("sync")
        placement.create(name)
        placement.create(parent, name)
        beside_nova.command("sync")
        assert placement.find(parent)["generation"] == 0
        placement.put(parent, "inventories", {"VGPU": {"total": 1}})
        placement.set_traits(parent, ["OWNER_NOVA"])
        until(lambda: placement.candidates(name, "VGPU:1") == [])
