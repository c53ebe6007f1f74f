"""`reset`, and the service's own repairs."""

import pytest

from lab import faults, guests, hosts
from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.resets import Resets
from lab.waiting import until

GPU, OTHER = "0000:b1:00.0", "0000:ca:00.0"
LADDER = ["flr", "bus", "rescan"]


@pytest.mark.parametrize("cure", LADDER)
def test_it_climbs_until_the_card_answers_and_restores_the_binding(site, cure):
    host = site.host
    host.write(GPU, driver_override="vfio-pci")
    site.resets.default_driver = "nvidia"
    faults.fall_off_bus(host, GPU)
    site.agent.configure(health={"grace": 0})
    site.json("sync")
    site.resets.on_reset = lambda _, method: method == cure and faults.answer_again(host, GPU)
    assert site.json("reset", GPU)["passed"]
    assert site.resets.methods(GPU) == LADDER[: LADDER.index(cure) + 1]
    assert ((host.path(GPU) / "driver").resolve().name, site.fence()) == ("vfio-pci", None)
    assert (host.path(GPU) / "driver_override").read_text().strip() == "vfio-pci"
    assert len(site.events("reset")) == len(site.resets.done)


@pytest.mark.parametrize("fencing", ["enforce", "report"])
def test_a_fault_that_no_reset_cures_says_reboot_and_ends_with_one(site, fencing):
    site.agent.configure(health={"fencing": fencing, "hold_down": 0})
    faults.log_xid(site.host, GPU, 119)
    assert f"node-agent reset {GPU}" in site.findings()["GPU_UNHEALTHY"]
    site.resets.on_reset = lambda *_: faults.fall_off_bus(site.host, GPU)
    site.json("reset", GPU, status=1)
    assert (site.resets.methods(GPU), site.fence()["enforced"]) == (LADDER, True)
    assert "reboot the host" in site.findings()["GPU_UNHEALTHY"]
    faults.answer_again(site.host, GPU)
    faults.boot(site.host)
    site.json("sync")
    assert site.fence() is None


def test_a_memory_fault_outlasts_a_reset_until_a_person_clears_it(site):
    faults.log_xid(site.host, GPU, 48)
    assert site.checks("reset", GPU, status=1)["health"] == "fail"
    assert "A reset does not clear that fault" in site.said
    assert site.resets.methods(GPU) == ["flr"]
    assert f"unfence {GPU} --clear-faults" in site.fence()["until"]


def test_no_bus_reset_reaches_a_neighbour(site):
    site.host.add("0000:b1:01.0", "144d:a80a", "010802", driver="nvme")
    faults.fall_off_bus(site.host, GPU)
    site.json("reset", GPU, status=1)
    assert site.resets.methods(GPU) == ["flr", "rescan"]
    assert "shares its bus with 0000:b1:01.0" in site.said


@pytest.mark.parametrize(
    ("model", "vgpu"), [("A2", "A2-4Q: 2"), ("A100", "A100-2-10C: 2"), ("T4", "T4-4Q: 2")]
)
def test_a_card_gets_its_vfs_instances_and_vgpus_back(host, cli, tmp_path, model, vgpu):
    agent, file = Agent(tmp_path / "agent", "hv", host.root, None, None), tmp_path / "layout.yaml"
    file.write_text(f"{{version: 1, layouts: {{a: [{{vgpu: {{{vgpu}}}}}]}}}}")
    with Driver(host) as driver, Resets(host) as resets:
        card = driver.add(GPU, model)
        resets.equip(GPU)
        agent.configure(layout={"file": file, **driver.options}, libvirt={"enabled": False})
        assert cli("--config-file", agent.config, "layout", "apply").status == 0
        before = dict(card.vgpus), driver.instances(GPU)
        agent.configure(layout={"file": None})
        faults.log_xid(host, GPU, 119)
        during = []
        resets.on_reset = lambda *_: during.append((driver.driver_of(GPU), len(card.vfs)))
        done = cli("--config-file", agent.config, "reset", GPU)
        assert done.status == 0, done.err
        assert (during, (card.vgpus, driver.instances(GPU))) == ([(None, 0)], before)


def test_the_service_repairs_an_idle_card_once_and_then_says_what_to_do(site):
    agent, host = site.agent, site.host
    agent.configure(health={"hold_down": 0, "interval": 0.2})
    site.switch_on()
    agent.set_guests(guests.domain("tenant", OTHER, running=False))
    with agent.running():
        for card in (OTHER, GPU):
            faults.log_xid(host, card, 119)
        until(lambda: site.resets.done and site.fence() is None)
        faults.log_xid(host, GPU, 119)
        until(lambda: "come back after a reset, so reboot the host" in agent.log())
        assert "reboot the host" in site.fence()["reason"]
        faults.boot(host)
        agent.hang_up()
        until(lambda: site.fence() is None)
        faults.log_xid(host, GPU, 119)
        until(lambda: "after a reset and a reboot, so replace the card" in agent.log())
        assert agent.api.metric("gpu_resets_total", kind="repair", result="passed") == 1
    assert (site.resets.done, "Traceback" in agent.log()) == ([(GPU, "flr")], False)


def test_the_service_resets_only_for_faults_that_call_for_it_and_not_for_ever(site):
    agent, host = site.agent, site.host
    hosts.add_a100(host, third := "0000:41:00.0")
    site.resets.equip(third)
    agent.configure(health={"hold_down": 0, "interval": 0.2})
    site.switch_on(repair_attempts=2)
    faults.log_xid(host, OTHER, 79)
    faults.log_xid(host, third, 48)
    with agent.running():
        for count, xid in enumerate((119, 62), 1):
            faults.log_xid(host, GPU, xid)
            until(lambda n=count: len(site.resets.done) == n and site.fence() is None)
        faults.log_xid(host, GPU, 95)
        until(lambda: "used up its repairs" in agent.log())
    assert site.resets.done == [(GPU, "flr")] * 2
