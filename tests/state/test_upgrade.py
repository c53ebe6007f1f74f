"""State directories of format 3, whose agent was killed in the middle of a change."""

import json
import shutil

import pytest

from lab import paths
from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.resets import Resets
from node_agent.features.cleaning import state as cleaning
from node_agent.model.task import TaskStage
from node_agent.state.store import DiskStore

GPU = "0000:17:00.0"


class Upgraded:
    """A T4 as the kill has left it, which is without vGPUs."""

    def __init__(self, change, driver, folder, cli):
        self.driver, self._cli = driver, cli
        self.agent = Agent(folder, "hv", driver.host.root, None, None)
        self.agent.configure(layout=driver.options, libvirt={"enabled": False})
        shutil.copytree(paths.TEST_DATA / "under-way-v3" / change, self.agent.state_path)
        self.before = self.stored("state.json") | {"sysroot": str(driver.host.root)}
        (self.agent.state_path / "state.json").write_text(json.dumps(self.before))
        boot = self.before["health"]["boot"]
        driver.host.write(driver.host.root / "proc/sys/kernel/random", boot_id=boot)

    def stored(self, name):
        return json.loads((self.agent.state_path / name).read_text())

    def run(self, *arguments):
        done = self._cli("--config-file", self.agent.config, *arguments, "--format", "json")
        assert done.status == 0, done.err
        self.driver.settle()
        return json.loads(done.out)

    def fence_sources(self):
        return [s for fence in self.run("discover")["gpu"]["fences"] for s in fence["sources"]]


@pytest.fixture
def upgraded(host, tmp_path, cli):
    with Driver(host) as driver, Resets(host) as resets:
        driver.add(GPU, "T4")
        resets.equip(GPU)
        yield lambda change: Upgraded(change, driver, tmp_path / "agent", cli)


def test_a_layout_stays_fenced_and_is_finished(upgraded, tmp_path):
    site = upgraded("layout")
    (tmp_path / "layout.yaml").write_text("{version: 1, layouts: {a: [{vgpu: {T4-1Q: 3}}]}}")
    site.run("sync")
    assert site.fence_sources() == ["layout"]
    site.agent.configure(layout={"file": tmp_path / "layout.yaml"})
    site.run("layout", "apply")
    assert (site.driver.vgpus(GPU), site.fence_sources()) == ({"T4-1Q": 3}, [])
    assert site.stored("state.json.v3") == site.before


def test_a_cleaning_gets_its_card_restored_and_its_rom_checked(upgraded, host):
    site = upgraded("cleaning")
    (record,) = site.stored("cleaning.json")["cards"].values()
    host.bind(GPU, None)
    assert site.fence_sources() == ["cleaning", "reset"]
    site.run("sync")
    assert site.driver.driver_of(GPU) == "nvidia"
    assert set(site.driver.cards[GPU].vgpus) == {v["uuid"] for v in record["setup"]["vgpus"]}
    assert site.fence_sources() == ["cleaning"]
    (host.path(GPU) / "rom").write_bytes(b"as shipped")
    checks = {check["name"]: check["result"] for check in site.run("clean", GPU)["checks"]}
    assert (checks["rom"], site.fence_sources()) == ("pass", [])


def test_an_onboardings_test_mdev_is_removed(upgraded, host):
    site = upgraded("onboarding")
    (mdev,) = site.before["lifecycle"]["testMdevs"]
    (host.path(GPU) / "mdev_supported_types/nvidia-230/create").write_text(mdev)
    site.driver.settle()
    assert list(site.driver.cards[GPU].vgpus) == [mdev]
    site.run("sync")
    assert (site.driver.vgpus(GPU), site.fence_sources()) == ({}, [])


def test_the_cleanings_record_of_version_1_opens_whole(tmp_path):
    old = json.loads((paths.TEST_DATA / "state-v3.json").read_text())
    old["health"]["boot"] = "b"
    old["health"]["cards"][0]["byWork"] = {"reset": {"reason": "It is being reset", "since": 1}}
    (tmp_path / "state.json").write_text(json.dumps(old))
    shutil.copy(paths.TEST_DATA / "cleaning-v1.json", tmp_path / "cleaning.json")
    card = DiskStore(tmp_path, old["sysroot"]).read().history.cards[0]
    record, task = cleaning.record_of(card), card.tasks["reset"]
    assert (record.rom, record.attempts[0].faults, task.stage) == (
        "ab12",
        ("Xid119",),
        TaskStage.FAILED,
    )
    setup = cleaning.setup_in(task.notes)
    assert (task.notes["shape"]["vgpus"], setup.reset_methods) == ({"A2-4Q": 2}, ("flr", "bus"))
    assert [binding.driver for binding in setup.bindings.values()] == ["nvidia"]
