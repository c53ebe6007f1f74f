"""`onboard` and `decommission` with both servers."""

import os
import signal
import subprocess

import pytest

from lab import guests, hosts, mdev_driver, paths
from lab.hosts import MIXED_TRAITS
from lab.waiting import until
from node_agent.model.hypervisor import DEPLOYED_GROUP

A2, ONE, L40S = "0000:17:00.0", "0000:b1:00.0", "0000:26:00.0"
DISABLED = "COMPUTE_STATUS_DISABLED"


@pytest.fixture(autouse=True)
def created(agent, mixed):
    agent.set_guests()
    with mdev_driver.running(mixed) as uuids:
        yield uuids


@pytest.fixture
def definitions(mixed):
    """One of the GPU's, and one of another device's."""
    for parent in ("0000:17:00.4", "0000:02:00.0"):
        mixed.write(mixed.root / "etc/mdevctl.d" / parent, **{hosts.MDEV: "{}"})
    return lambda: [path.parent.name for path in (mixed.root / "etc/mdevctl.d").glob("*/*")]


def results(done):
    return {each["name"]: each["result"] for each in done["checks"] if each["device"] == A2}


def mdevs(host):
    return os.listdir(host.root / "sys/bus/mdev/devices")


def test_onboarding_beside_nova_waits_for_the_root_and_keeps_out_of_its_way(
    cloud, placement, beside_nova, created, name
):
    done = beside_nova.command("onboard")
    assert (done.returncode, "no root provider" in done.stdout) == (1, True)
    assert cloud.conditions(name)["GPUOnboarded"]["status"] == "False"

    placement.create(name, VCPU=64)
    found = results(beside_nova.json("onboard"))
    assert (found["crd"], found["traits"], found["mdev_test"]) == ("pass", "pass", "skip")
    assert cloud.conditions(name)["GPUOnboarded"]["status"] == "True"

    placement.set_traits(name, MIXED_TRAITS | {DISABLED})
    placement.create(f"{name}_pci_0000_17_00_5", name, VGPU=1)
    allocation = placement.allocate(f"{name}_pci_0000_17_00_5", VGPU=1)
    assert (results(beside_nova.json("onboard"))["mdev_test"], created) == ("skip", [])
    placement.call("DELETE", allocation)
    assert results(beside_nova.json("onboard"))["mdev_test"] == "pass"


def test_onboarding_does_not_pass_without_placements_answer(agent, proxy):
    proxy.before = lambda *_: 503
    done = agent.command("onboard", "--format", "json")
    assert (done.returncode, '"passed": false' in done.stdout) == (3, True)


def test_a_crash_leaves_no_test_mdev_after_the_next_start(agent, host):
    hosts.add_t4(host, A2)
    agent.configure(discovery={"sysroot": host.root})
    process = subprocess.Popen([paths.NODE_AGENT, "--config-file", agent.config, "onboard"])
    with mdev_driver.running(host, lambda _: process.kill()):
        assert process.wait(60) == -signal.SIGKILL
    assert len(mdevs(host)) == 1
    with mdev_driver.running(host), agent.running():
        until(lambda: not mdevs(host))


@pytest.mark.slow
def test_decommission_clears_it_all_and_lasts_until_onboarding(
    cloud, kubernetes, placement, agent, mixed, definitions, name
):
    vf = hosts.add_l40s(mixed, L40S)[0]
    mixed.add_vendor_vfio(vf, hosts.L40S_TYPES, current=1155)
    kubernetes.merge(kubernetes.path(name), {"spec": {"customTraits": ["CUSTOM_RACK_7"]}})
    agent.set_guests(guests.domain("has no GPU"))
    with agent.running():
        cloud.wait_until_synced(name)
        until(lambda: len(kubernetes.hypervisor(name)["spec"]["customTraits"]) > 1)
        foretold = agent.json("decommission", "--dry-run")["changes"]
        assert (len(mdevs(mixed)), bool(placement.names(name))) == (1, True)
        changes = agent.json("decommission")["changes"]
        assert [
            each for each in foretold if each not in changes and each["system"] != "hypervisor"
        ] == []
        agent.hang_up()
        until(lambda: cloud.conditions(name)["GPUPlacementSynced"]["reason"] == "Decommissioned")
    with agent.running():
        until(lambda: agent.api.metric("publisher_up", publisher="placement"))
    for path in agent.state_path.glob("state.*"):
        path.write_text("{")
    agent.json("sync")
    assert (mdevs(mixed), definitions(), placement.names(name)) == ([], ["0000:02:00.0"], [])
    assert (mixed.path(vf) / "nvidia/current_vgpu_type").read_text() == "0"
    assert kubernetes.hypervisor(name)["spec"]["customTraits"] == ["CUSTOM_RACK_7"]
    assert agent.json("decommission")["changes"] == []
    assert cloud.conditions(name)["GPUDecommissioned"]["status"] == "True"

    mixed.remove(L40S)
    agent.json("forget", L40S)
    assert agent.json("onboard")["passed"]
    assert placement.traits(name) == MIXED_TRAITS
    assert "GPUDecommissioned" not in cloud.conditions(name)


def test_a_refusal_changes_nothing(cloud, placement, agent, mixed, name):
    def refused(status, hint):
        writes, state = cloud.writes(), (agent.state_path / "state.json").read_bytes()
        done = agent.command("decommission")
        assert (done.returncode, hint in done.stderr) == (status, True), done.stderr
        assert (cloud.writes(), (agent.state_path / "state.json").read_bytes()) == (writes, state)
        assert len(mdevs(mixed)) == 1

    agent.json("sync")
    allocation = placement.allocate(f"{name}_{ONE.upper()}", CUSTOM_PCI_10DE_20F1=1)
    refused(1, "is allocated to")
    placement.call("DELETE", allocation)
    placement.put(f"{name}_pci_0000_17_00_5", "inventories", {"VGPU": {"total": 1, "reserved": 1}})
    refused(1, "Someone else has a reservation")
    annotations = {"nova.openstack.cloud.sap/custom-traits": ",".join(MIXED_TRAITS)}
    cloud.kubernetes.call(
        "POST", "/api/v1/nodes", {"metadata": {"name": name, "annotations": annotations}}
    )
    refused(1, "annotation overwrites")
    mixed.remove(ONE)
    agent.set_guests(guests.domain("on a card that is gone", ONE, running=False))
    refused(1, "shut off")
    agent.configure(libvirt={"uri": None})
    refused(1, "guests are unknown")
    agent.set_guests()
    placement.put(name, "inventories", {"VCPU": {"total": 8}})
    refused(1, "Nova could still schedule")
    agent.configure(placement={"enabled": False})
    refused(1, "switched off")


@pytest.mark.parametrize("lost", [1, 4])
def test_one_that_was_cut_short_is_finished_by_the_service(
    cloud, placement, agent, proxy, mixed, name, lost
):
    agent.json("sync")
    deletions = []

    def lose_the_answer(method, path):
        if method == "DELETE":
            deletions.append(path)
        return 503 if len(deletions) >= lost else None

    proxy.after = lose_the_answer
    assert agent.command("decommission").returncode == 3
    assert cloud.conditions(name)["GPUDecommissioned"]["status"] == "False"
    proxy.after = lambda *_: None
    assert agent.json("fence", A2, "--reason", "fan")["fence"]["effective"]
    assert placement.candidates(name, "VGPU:1") == []
    with agent.running():
        until(lambda: cloud.conditions(name)["GPUDecommissioned"]["status"] == "True")
    assert (placement.names(name), mdevs(mixed)) == ([], [])


def test_an_mdev_that_does_not_go_is_a_failure(agent, host):
    hosts.add_t4(host, A2)
    host.add_mdev(A2, "nvidia-230")
    agent.configure(discovery={"sysroot": host.root})
    done = agent.command("decommission")
    assert (done.returncode, "is still there" in done.stderr) == (1, True)


def test_beside_nova_on_a_terminating_object_the_spec_is_skipped(
    kubernetes, placement, beside_nova, deployed, name
):
    child = f"{name}_pci_0000_17_00_4"
    placement.create(name, traits=[DISABLED], VCPU=64)
    placement.create(child, name, VGPU=1)
    beside_nova.json("sync")
    kubernetes.merge(deployed, {"spec": {"maintenance": "termination"}})

    assert "Skipped: spec.customTraits" in beside_nova.json("decommission")["warnings"][0]

    assert (placement.traits(name), placement.traits(child)) == ({DISABLED}, set())
    assert set(kubernetes.hypervisor(name, DEPLOYED_GROUP)["spec"]["customTraits"]) == MIXED_TRAITS
    assert "termination" in beside_nova.command("onboard").stderr


def test_a_root_of_novas_that_was_never_found_is_not_an_absent_one(beside_nova, mixed, tmp_path):
    (tmp_path / "nova.conf").write_text("[devices]\nenabled_mdev_types = nvidia-746\n")
    beside_nova.configure(nova={"config_files": tmp_path / "nova.conf"})
    done = beside_nova.command("decommission")
    assert (done.returncode, "root_provider" in done.stderr, len(mdevs(mixed))) == (1, True, 1)
