"""Tests of [placement] owner = agent, where the agent builds the provider tree."""

import pytest

from lab import hosts
from lab.hosts import MIXED_TRAITS

A100 = "CUSTOM_PCI_10DE_20F1"
MIXED_TREE = {
    "0000:B1:00.0": {A100: 1},
    "0000:CA:00.0": {A100: 1},
    **{f"pci_0000_17_00_{function}": {"VGPU": 1} for function in (4, 5, 6, 7)},
}


@pytest.fixture
def t4(mixed, agent, name):
    hosts.add_t4(mixed, "0000:3b:00.0")
    agent.configure(placement={"mdev_types": "nvidia-230"})
    agent.json("sync")
    return f"{name}_pci_0000_3b_00_0"


def test_the_tree_has_novas_names_and_can_be_scheduled_on(placement, agent, name):
    agent.json("sync")

    assert placement.totals(name) == MIXED_TREE
    assert placement.traits(name) == MIXED_TRAITS
    assert placement.traits(f"{name}_0000:B1:00.0") == {
        "CUSTOM_NVIDIA_A100_40GB",
        "CUSTOM_GPU_10DE_20F1",
    }
    required = "CUSTOM_VGPU_CAPABLE,CUSTOM_NVIDIA_A2,!CUSTOM_GPU_UNHEALTHY"
    placement.put(name, "inventories", {"MEMORY_MB": {"total": 1024}})
    assert len(placement.candidates(name, "VGPU:1,MEMORY_MB:1", required=required)) == 5


def test_the_recorded_a2_is_not_overbooked(shared, placement, agent, name):
    agent.configure(discovery={"sysroot": shared / "hosts/dl360-a2-vgpu.tar.gz"})
    agent.json("sync")
    functions = ("00_4", "00_5", "00_6", "02_0")
    assert placement.totals(name) == {f"pci_0000_08_{each}": {"VGPU": 1} for each in functions}


@pytest.mark.slow
def test_every_recording_syncs_and_settles(shared, cloud, name, tmp_path):
    for index, tarball in enumerate(sorted(shared.glob("hosts/*.tar.gz"))):
        agent = cloud.enrol(tmp_path / str(index), f"{name}-{index}", tarball)
        agent.json("sync")
        published = cloud.kubernetes.hypervisor(agent.name)["status"]["gpuDevices"]
        by_id = {f"CUSTOM_GPU_{g['vendorId']}_{g['productId']}".upper() for g in published}
        assert by_id
        assert by_id < cloud.placement.traits(agent.name)
        assert agent.json("sync")["changes"] == []


def test_a_gpu_that_is_forgotten_takes_its_providers_and_traits_along(
    placement, agent, remove_for_good, name
):
    agent.json("sync")
    placement.set_traits(name, MIXED_TRAITS | {"CUSTOM_RACK_7"})

    remove_for_good("0000:17:00.0", "0000:b1:00.0")

    gone = {"CUSTOM_NVIDIA_A2", "CUSTOM_GPU_10DE_25B6", "CUSTOM_VGPU_CAPABLE"}
    assert placement.totals(name) == {"0000:CA:00.0": {A100: 1}}
    assert placement.traits(name) == MIXED_TRAITS - gone | {"CUSTOM_RACK_7"}


def test_a_provider_with_allocations_is_closed_and_never_removed(placement, agent, mixed, name, t4):
    placement.put(t4, "inventories", {"VGPU": {"total": 16, "max_unit": 16, "reserved": 2}})
    allocation = placement.allocate(t4, VGPU=1)
    mixed.remove("0000:3b:00.0")

    assert "stays while it is in use" in agent.json("forget", "3b:00.0")["warnings"][0]
    assert t4 not in placement.candidates(name, "VGPU:1")
    assert agent.json("sync")["changes"] == []

    hosts.add_t4(mixed, "0000:3b:00.0")
    agent.json("sync")
    assert placement.inventories(t4)["VGPU"]["reserved"] == 2

    mixed.remove("0000:3b:00.0")
    placement.call("DELETE", allocation)
    agent.json("forget", "3b:00.0")
    assert placement.inventories(t4)["VGPU"]["reserved"] == 16

    placement.put(t4, "inventories", {"VGPU": {"total": 16}})
    agent.json("sync")
    assert placement.totals(name) == MIXED_TREE


def test_a_card_in_use_one_way_is_not_offered_the_other_way(placement, agent, mixed, name, t4):
    allocation = placement.allocate(t4, VGPU=1)
    mixed.remove("0000:3b:00.0")
    mixed.add("0000:3b:00.0", "10de:1eb8", driver="vfio-pci")

    agent.json("sync")
    assert "0000:3B:00.0" not in placement.totals(name)

    placement.call("DELETE", allocation)
    agent.json("sync")
    assert placement.totals(name) == MIXED_TREE | {"0000:3B:00.0": {"CUSTOM_PCI_10DE_1EB8": 1}}


def test_another_model_in_the_same_slot_replaces_the_class(placement, agent, mixed, name):
    agent.json("sync")
    allocation = placement.allocate(f"{name}_0000:B1:00.0", **{A100: 1})
    mixed.remove("0000:b1:00.0")
    mixed.add("0000:b1:00.0", "10de:2331", driver="vfio-pci")
    agent.json("sync")
    assert placement.totals(name)["0000:B1:00.0"] == {A100: 1}

    placement.call("DELETE", allocation)
    agent.json("sync")
    assert placement.candidates(name, "CUSTOM_PCI_10DE_2331:1") == [f"{name}_0000:B1:00.0"]
    assert placement.totals(name)["0000:B1:00.0"] == {"CUSTOM_PCI_10DE_2331": 1}
    assert "CUSTOM_NVIDIA_A100_40GB" not in placement.traits(f"{name}_0000:B1:00.0")


def test_drift_is_repaired_but_others_reservations_and_providers_stay(placement, agent, name, t4):
    changed = {"VGPU": {"total": 3, "reserved": 1}, "DISK_GB": {"total": 5}}
    placement.put(t4, "inventories", changed)
    placement.call("DELETE", placement.path(f"{name}_0000:B1:00.0"))
    placement.create(f"{name}_fpga", name, CUSTOM_FPGA=1)

    agent.json("sync")

    others = {"fpga": {"CUSTOM_FPGA": 1}, "pci_0000_3b_00_0": {"VGPU": 16, "DISK_GB": 5}}
    assert placement.totals(name) == MIXED_TREE | others
    assert placement.inventories(t4)["VGPU"]["reserved"] == 1


def test_a_card_that_someone_else_offers_is_not_offered_twice(placement, agent, name):
    placement.create(name)
    placement.create(f"{name}_0000:17:00.0", name, PGPU=1)
    assert "0000:17:00.0 is not offered" in agent.json("sync")["warnings"][0]
    assert placement.candidates(name, "VGPU:1") == []


def test_a_late_driver_changes_nothing_in_placement(placement, agent, mixed):
    agent.json("sync")
    mixed.remove_vfs("0000:17:00.0")
    mixed.bind("0000:17:00.0", None)
    writes = placement.agent_writes()
    agent.json("sync")
    assert placement.agent_writes() == writes


@pytest.mark.parametrize("cpus", ["VCPU", "PCPU"])
def test_novas_root_is_refused(cloud, placement, agent, name, cpus):
    placement.create(name, **{cpus: 8})
    writes = placement.agent_writes()
    done = agent.command("sync")
    assert done.returncode == 1
    assert "owner = nova" in done.stderr
    assert placement.agent_writes() == writes
    assert cloud.conditions(name)["GPUPlacementSynced"]["reason"] == "RootOwnedByNova"


def test_the_root_takes_the_configured_name_and_uuid(placement, agent, name):
    uuid, root = "0a1b2c3d-0000-4000-8000-00000000beef", f"{name} & co?/é"
    agent.configure(placement={"root_provider": root, "root_uuid": uuid})
    agent.json("sync")
    assert placement.find(root)["uuid"] == uuid
    assert placement.totals(root) == MIXED_TREE
    assert agent.json("sync")["changes"] == []


def test_after_a_corrupt_state_only_what_is_provably_its_own_goes(cloud, agent, mixed, name):
    agent.json("sync")
    for path in agent.state_path.glob("state.*"):
        path.write_text("{")
    mixed.remove("0000:17:00.0")

    assert "set aside" in agent.json("sync")["warnings"][0]

    assert cloud.placement.totals(name).keys() == {"0000:B1:00.0", "0000:CA:00.0"}
    assert cloud.placement.traits(name) == MIXED_TRAITS
    assert cloud.kubernetes.hypervisor(name)["spec"]["customTraits"] == sorted(MIXED_TRAITS)
    assert "set aside" in cloud.conditions(name)["GPUDiscovered"]["message"]


def test_another_sysroots_state_stops_every_write(cloud, agent, host):
    agent.json("sync")
    writes = cloud.writes()
    for command in ("sync", "withdraw", "run"):
        done = agent.command(command, "--sysroot", host.root)
        assert done.returncode == 1
        assert "belongs to the sysroot" in done.stderr
    assert cloud.writes() == writes


@pytest.mark.parametrize("lost", [1, 2, 3, 4, 20])
def test_a_pass_cut_short_after_any_write_is_completed_and_can_be_undone(
    placement, agent, proxy, name, lost
):
    writes = []

    def lose_the_answer(method, path):
        if method != "GET" and path.startswith("/resource_providers"):
            writes.append(path)
            return 503 if len(writes) == lost else None
        return None

    proxy.after = lose_the_answer
    assert agent.command("sync").returncode == 3
    agent.json("sync")
    assert placement.totals(name) == MIXED_TREE
    agent.json("withdraw")
    assert not any(map(placement.traits, placement.names(name)))


def test_a_reservation_outlasts_a_smaller_total(placement, agent, t4):
    placement.put(t4, "inventories", {"VGPU": {"total": 16, "reserved": 6}})
    for kind, total in (("nvidia-232", 6), ("nvidia-230", 16)):
        agent.configure(placement={"mdev_types": kind})
        agent.json("sync")
        inventory = placement.inventories(t4)["VGPU"]
        assert (inventory["total"], inventory["reserved"]) == (total, 6)


def test_a_root_that_the_hypervisor_named_is_not_lost_without_it(
    kubernetes, placement, agent, mixed, name
):
    uuid = placement.create(f"other-{name}")
    kubernetes.merge(kubernetes.path(name) + "/status", {"status": {"hypervisorId": uuid}})
    agent.json("sync")
    kubernetes.call("DELETE", kubernetes.path(name))
    mixed.remove("0000:b1:00.0")
    agent.command("forget", "b1:00.0")
    assert placement.names(name) == []
    assert MIXED_TREE.keys() - placement.totals(f"other-{name}").keys() == {"0000:B1:00.0"}


def test_a_renamed_host_gets_no_second_tree_until_the_first_has_gone(placement, agent, name):
    agent.json("sync")
    agent.json("withdraw")
    agent.configure(placement={"root_provider": f"new-{name}"})
    done = agent.command("sync")
    assert (done.returncode, placement.names(f"new-{name}")) == (1, [])
    assert "withdraw --providers" in done.stderr

    agent.json("withdraw", "--providers")
    agent.json("sync")
    assert (placement.names(name), placement.totals(f"new-{name}")) == ([], MIXED_TREE)
