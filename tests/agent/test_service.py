import os
import shutil
import signal
import subprocess
import time

import pytest

from lab import hosts
from lab.waiting import until

NEW = "0000:e3:00.0"


@pytest.fixture
def service(cloud, agent, name):
    """So far from its next resync that only an event can wake it."""
    agent.configure(DEFAULT={"debug": True}, discovery={"interval": 3600})
    with agent.running() as process:
        cloud.wait_until_synced(name)
        yield process


@pytest.fixture
def may_send_uevents():
    if os.geteuid() == 0 or os.environ.get("CI"):
        return
    if not shutil.which("sudo") or subprocess.run(["sudo", "-n", "true"]).returncode:
        pytest.skip("sending a uevent needs root, or sudo without a password")


def gpus(kubernetes, name):
    listed = kubernetes.hypervisor(name).get("status", {}).get("gpuDevices", ())
    return [gpu["pciAddress"] for gpu in listed]


def scans(agent):
    return agent.log().count("Scanned the host")


def test_sighup_looks_again_and_sigterm_stops_with_0(cloud, service, agent, mixed, name):
    hosts.add_a100(mixed, NEW)
    agent.hang_up()
    until(lambda: NEW in gpus(cloud.kubernetes, name))
    until(lambda: cloud.placement.totals(name).get(NEW.upper()))
    service.send_signal(signal.SIGTERM)
    assert service.wait(20) == 0
    assert "Traceback" not in agent.log()


def test_sighup_rereads_options_and_survives_a_wrong_file(kubernetes, service, agent, mixed, name):
    agent.configure(discovery={"exclude": "10de:20f1"})
    agent.hang_up()
    until(lambda: gpus(kubernetes, name) == ["0000:17:00.0"])

    agent.configure(discovery={"exclude": "nonsense"})
    hosts.add_t4(mixed, NEW)
    agent.hang_up()
    until(lambda: gpus(kubernetes, name) == ["0000:17:00.0", NEW])
    assert "The configuration stays as it was" in agent.log()


def test_a_burst_of_uevents_costs_few_scans_and_misses_nothing(
    may_send_uevents, kubernetes, service, agent, mixed, name
):
    before = scans(agent)
    agent.uevent("net", count=20)
    time.sleep(0.3)
    assert scans(agent) == before

    card = hosts.add_a100(mixed, NEW, plugged=False)
    agent.uevent(count=500)
    mixed.plug(card)
    agent.uevent()
    until(lambda: NEW in gpus(kubernetes, name))
    assert scans(agent) - before < 20


def test_idle_resyncs_and_a_restart_write_nothing(cloud, placement, agent):
    agent.json("sync")
    agent.configure(discovery={"interval": 0.1})
    writes, reads = cloud.writes(), len(placement.agent_requests())
    state = (agent.state_path / "state.json").stat()
    with agent.running():
        until(lambda: len(placement.agent_requests()) > reads + 60)
    assert cloud.writes() == writes
    assert (agent.state_path / "state.json").stat().st_mtime_ns == state.st_mtime_ns
    assert len(agent.log().splitlines()) == 6, agent.log()


def test_the_interval_repairs_drift(cloud, kubernetes, placement, agent, name):
    agent.configure(discovery={"interval": 0.2})
    with agent.running():
        cloud.wait_until_synced(name)
        placement.set_traits(name, {"CUSTOM_RACK_7"})
        # A trait cannot be deleted while a provider that an earlier test has left still has it.
        marked = placement.get("/resource_providers", required="CUSTOM_GPU_UNHEALTHY")
        for each in marked["resource_providers"]:
            placement.set_traits(each["name"], ())
        placement.call("DELETE", "/traits/CUSTOM_GPU_UNHEALTHY")
        kubernetes.call("DELETE", kubernetes.path(name))
        kubernetes.create_hypervisor(name)
        until(lambda: placement.traits(name) == hosts.MIXED_TRAITS | {"CUSTOM_RACK_7"})
        until(lambda: placement.answers("/traits/CUSTOM_GPU_UNHEALTHY"))
        until(lambda: len(gpus(kubernetes, name)) == 3)


def test_a_change_is_written_before_anything_is_read(
    may_send_uevents, cloud, proxy, service, agent, mixed, name
):
    requests = []
    time.sleep(2)
    proxy.before = lambda method, path: requests.append(method)
    hosts.add_a100(mixed, NEW)
    agent.uevent()
    until(lambda: "GET" in requests)
    assert requests[:4] == ["POST", "PUT", "PUT", "GET"]


def test_it_picks_up_novas_root_when_that_appears(cloud, placement, beside_nova, name):
    beside_nova.configure(discovery={"interval": 0.2})
    with beside_nova.running():
        until(lambda: "GPUPlacementSynced" in cloud.conditions(name))
        placement.create(f"{name}.example.org", VCPU=64)
        cloud.wait_until_synced(name)
    assert placement.traits(f"{name}.example.org") == hosts.MIXED_TRAITS


def test_a_dry_run_logs_each_write_once_and_makes_none(cloud, agent):
    agent.configure(DEFAULT={"debug": True}, discovery={"interval": 0.1})
    writes = cloud.writes()
    with agent.running("--dry-run"):
        until(lambda: scans(agent) > 15)
    assert cloud.writes() == writes
    assert agent.log().count("would write to placement: create provider") == 7
    assert not agent.state_path.exists()


def test_an_unreadable_sysfs_is_not_a_host_without_gpus(cloud, service, agent, mixed, name):
    tree = cloud.placement.totals(name)
    shutil.move(mixed.devices, mixed.root / "aside")
    agent.hang_up()
    until(lambda: cloud.conditions(name)["GPUDiscovered"]["reason"] == "SysfsUnreadable")
    assert len(gpus(cloud.kubernetes, name)) == 3
    assert cloud.placement.totals(name) == tree

    shutil.move(mixed.root / "aside", mixed.devices)
    agent.hang_up()
    until(lambda: cloud.conditions(name)["GPUDiscovered"]["status"] == "True")


def test_with_a_full_disk_the_status_goes_out_and_no_trait_goes_unrecorded(
    cloud, service, agent, mixed, name
):
    (agent.state_path / "state.new").symlink_to("/dev/full")
    (agent.state_path / "state.copy").unlink()  # Its blocks would take the change.
    hosts.add_t4(mixed, NEW)
    agent.hang_up()
    until(lambda: cloud.conditions(name)["GPUPlacementSynced"]["reason"] == "StateUnusable")
    assert NEW in gpus(cloud.kubernetes, name)
    assert cloud.placement.traits(name) == hosts.MIXED_TRAITS

    (agent.state_path / "state.new").unlink()
    until(lambda: "CUSTOM_NVIDIA_T4" in cloud.placement.traits(name))


@pytest.mark.slow
def test_with_placement_down_the_hypervisor_stays_in_sync(cloud, service, agent, mixed, name):
    def spec_traits():
        return cloud.kubernetes.hypervisor(name)["spec"]["customTraits"]

    with cloud.placement.stopped():
        mixed.add(NEW, "10de:233b", driver="vfio-pci")
        mixed.remove("0000:17:00.0")
        assert agent.command("forget", "0000:17:00.0").returncode == 3
        agent.hang_up()
        until(lambda: cloud.conditions(name)["GPUPlacementSynced"]["status"] == "False")
        until(lambda: "CUSTOM_NVIDIA_A2" not in spec_traits())
        assert NEW in gpus(cloud.kubernetes, name)
        assert "CUSTOM_NVIDIA_H200" not in spec_traits()
        writes = cloud.writes()
        time.sleep(1.5)
        assert cloud.writes() == writes
        done = agent.command("sync")
        assert done.returncode == 3
        assert "Connection refused" in done.stderr
        assert agent.log().count("Connection refused") == 1
    cloud.wait_until_synced(name)
    until(lambda: "CUSTOM_NVIDIA_H200" in spec_traits())
    assert cloud.placement.totals(name).keys() == {"0000:B1:00.0", "0000:CA:00.0", NEW.upper()}


@pytest.mark.slow
def test_with_kubernetes_down_placement_stays_in_sync(cloud, service, agent, mixed, name):
    with cloud.kubernetes.stopped():
        hosts.add_a100(mixed, NEW)
        agent.hang_up()
        until(lambda: cloud.placement.totals(name).get(NEW.upper()))
        mixed.remove("0000:b1:00.0")
        assert agent.command("forget", "0000:b1:00.0").returncode == 3
        assert "0000:B1:00.0" not in cloud.placement.totals(name)
        agent.hang_up()
    until(lambda: gpus(cloud.kubernetes, name) == ["0000:17:00.0", "0000:ca:00.0", NEW])


def test_a_placement_that_hangs_holds_up_neither_the_hypervisor_nor_a_stop(cloud, agent, name):
    agent.configure(placement={"timeout": 600})
    with cloud.placement.frozen(), agent.running() as process:
        until(lambda: gpus(cloud.kubernetes, name))
        process.terminate()
        assert process.wait(30) == 0


def test_sync_gives_up_on_servers_that_hang(cloud, agent):
    agent.configure(placement={"timeout": 1}, kubernetes={"timeout": 1})
    with cloud.placement.frozen(), cloud.kubernetes.frozen():
        done = agent.command("sync")
    assert done.returncode == 3
    assert done.stderr.count("it timed out") == 2
