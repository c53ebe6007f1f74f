"""Layouts with the real servers: the controller, the fence, the fleet, and Nova's files."""

import os

import pytest

from lab import guests
from lab.servers.base import unused_port
from lab.servers.proxy import Proxy
from lab.waiting import until

pytestmark = pytest.mark.slow

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
LABEL = "node-agent.c5c3.io/layout"
TWO = """\
version: 1
layouts:
  small: [{vgpu: A2-4Q}]
  large: [{vgpu: A2-8Q}]
"""


def free_vgpus(placement, name):
    """Each VF's provider has one. A single request is used, since providers come and go."""
    tree = placement.find(name)["uuid"]
    return len(
        placement.get("/resource_providers", in_tree=tree, resources="VGPU:1")["resource_providers"]
    )


def test_the_label_picks_the_layout_and_an_allocation_makes_it_wait(in_cloud, cloud, name):
    site, placement = in_cloud, cloud.placement
    site.driver.add(GPU, "A2")
    site.file.write_text(TWO)

    def label(value):
        cloud.kubernetes.merge(
            cloud.kubernetes.path(name), {"metadata": {"labels": {LABEL: value}}}
        )

    def reaches(reason):
        until(
            lambda: cloud.conditions(name).get("GPULayoutApplied", {}).get("reason") == reason, 40
        )
        return cloud.conditions(name)["GPULayoutApplied"]["message"]

    with site.agent.running():
        reaches("LayoutNotChosen")
        label("small")
        reaches("Applied")
        assert (free_vgpus(placement, name), cloud.fences(name)) == (4, {})

        effects = site.driver.effects
        label("tiny")
        assert "The file has small, large" in reaches("LayoutUnknown")
        consumer = guests.guest_id(name)
        placement.allocate(f"{name}_pci_0000_17_00_4", consumer, VGPU=1)
        label("large")
        assert f"allocated to {consumer}" in reaches("Waiting")
        until(lambda: cloud.fences(name).get(GPU, {}).get("effective"))
        assert site.driver.effects == effects
        drift = site.json("fleet")["layoutDrift"]
        assert [each["reason"] for each in drift if each["host"] == name] == ["Waiting"]

        placement.call("DELETE", f"/allocations/{consumer}")
        reaches("Applied")
        assert (free_vgpus(placement, name), cloud.fences(name)) == (2, {})

        # An edit of the file is seen without a signal, and a host in its layout is quiet.
        site.file.write_text(TWO.replace("A2-8Q", "{A2-8Q: 1}"))
        until(lambda: site.driver.vgpus(GPU) == {"A2-8Q": 1} and not cloud.fences(name))
        reaches("Applied")
        assert (site.apply(), site.states()) == ([], {GPU: "applied"})
    assert "Traceback" not in site.agent.log()

    # The label is remembered for a boot, which asks no server.
    site.driver.reboot()
    site.apply(flags=["--boot"])
    assert site.driver.vgpus(GPU) == {"A2-8Q": 1}


def test_a_card_is_out_of_scheduling_before_its_first_step(in_cloud, placement, name):
    site = in_cloud
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-4Q}")
    site.agent.configure(health={"fencing": "report"})
    seen = []
    site.driver.after_effect = lambda: seen.append(free_vgpus(placement, name))
    site.apply("{vgpu: A2-8Q}")
    assert (seen, free_vgpus(placement, name)) == ([0] * 6, 2)


def test_nothing_is_undone_while_placement_is_down(in_cloud):
    site = in_cloud
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-4Q}")
    site.agent.configure(placement={"endpoint": f"http://127.0.0.1:{unused_port()}"})
    assert site.apply("{vgpu: A2-8Q}", status=1) == []
    assert "The allocations are unknown" in site.errors


@pytest.mark.mig
def test_where_no_fence_can_hold_the_service_waits_and_a_command_needs_force(site, tmp_path):
    site.driver.add(GPU, "H100")
    (tmp_path / "nova.conf").write_text(f'[pci]\ndevice_spec = {{"address": "{GPU}"}}\n')
    site.agent.configure(nova={"config_files": tmp_path / "nova.conf"})
    site.want("{vgpu: H100-80C}")
    with site.agent.running():
        until(lambda: f"waiting. Nova could still schedule onto {GPU}" in site.agent.log())
        assert (site.apply(status=1), site.driver.effects) == ([], 0)
        site.apply(flags=["--force"])
    assert f"Nova could still schedule onto {GPU}" in site.result["warnings"][0]


def test_the_service_backs_off_from_a_card_that_fails(site):
    site.driver.add(GPU, "A2")
    site.driver.faults["cut", GPU] = 99
    site.want("{vgpu: A2-4Q}")
    with site.agent.running():
        until(lambda: f"{GPU} has failed" in site.agent.log())
        for _ in range(3):
            site.json("sync")
        site.driver.faults.clear()
        assert sum(each.startswith("sriov-manage") for each in site.driver.calls) == 1
        site.want("{vgpu: A2-8Q}")
        until(lambda: site.driver.vgpus(GPU) == {"A2-8Q": 2})


@pytest.mark.mig
def test_novas_files_follow_the_layout_and_doctor_sees_when_they_do_not(site, host, tmp_path):
    site.driver.add(GPU, "A100")
    site.driver.add(OTHER, "L40S")
    site.driver.add("0000:5e:00.0", "H100")
    site.driver.add("0000:86:00.0", "T4")
    entries = [
        "{passthrough: true}",
        "{model: A100 40GB, vgpu: {A100-1-5C: 3, A100-2-10C: 2}}",
        "{model: L40S, vgpu: {L40S-4Q: 3, L40S-12Q: 3}}",
        "{model: T4, vgpu: {T4-4Q: 2}}",
    ]
    site.want(*entries)
    assert "layout apply" in site.run("generate", "nova-conf").err
    site.apply()
    conf = tmp_path / "gpu.conf"
    assert "offers no L40S-4Q" in site.run("generate", "nova-conf", "--output", conf).err
    assert (
        conf.read_text().count("CUSTOM_VGPU_NVIDIA_1153"),
        conf.read_text().count("max_instances = 2"),
    ) == (4, 1)
    labels = [each["label"] for each in site.json("generate", "flavors")["flavors"]]
    assert sorted(labels) == [
        *("One GRID A100-1-5C", "One GRID A100-2-10C", "One GRID T4-4Q"),
        *("One NVIDIA L40S-12Q", "One whole NVIDIA H100 80GB"),
    ]
    assert site.json("generate", "provider-config")["providers"]

    def problems():
        found = site.agent.findings()
        return [(each["code"], each["device"]) for each in found if each["severity"] != "info"]

    site.agent.configure(nova={"config_files": conf}, libvirt={"uri": None, "enabled": False})
    assert problems() == []
    site.want(*entries, "{model: T4, vgpu: T4-1Q}", "{model: L40S, passthrough: true}")
    assert problems() == [("LAYOUT_NOVA_DIFFERS", OTHER), ("LAYOUT_NOVA_DIFFERS", "0000:86:00.0")]

    # nova-compute started 100 s ago: before the file was written, and the cards were reshaped.
    site.want(*entries)
    host.write(host.root / "proc", uptime="1000.0 0")
    ticks = 900 * os.sysconf("SC_CLK_TCK")
    host.write(
        host.root / "proc/9",
        cmdline="python3\0/usr/bin/nova-compute\0",
        stat=f"9 (n) {'0 ' * 19}{ticks}",
    )
    assert problems() == [("NOVA_RESTART_NEEDED", None)]
    os.utime(conf, (0, 0))
    assert problems() == [("NOVA_RESTART_NEEDED", OTHER), ("NOVA_RESTART_NEEDED", "0000:5e:00.0")]
    host.write(host.root / "proc", uptime="900.0 0")
    assert problems() == []


@pytest.mark.parametrize("then", ["sync", "unfence"])
def test_a_card_that_waited_is_released_when_its_label_is_removed(in_cloud, kubernetes, name, then):
    def label(value):
        labels = {"node-agent.c5c3.io/layout": value}
        kubernetes.merge(kubernetes.path(name), {"metadata": {"labels": labels}})

    site = in_cloud
    site.driver.add(GPU, "T4")
    site.file.write_text("{version: 1, layouts: {a: [{vgpu: {T4-4Q: 1}}], b: [{vgpu: T4-1Q}]}}")
    label("a")
    site.apply()
    site.agent.set_guests(guests.domain("tenant", *site.mdevs()))
    label("b")
    site.apply(status=1)
    assert list(site.fences()) == [GPU]
    label(None)
    site.agent.set_guests()
    site.json(*((then, GPU) if then == "unfence" else (then,)))
    assert (site.fences(), site.driver.vgpus(GPU)) == ({}, {"T4-4Q": 1})


def test_a_change_during_which_placement_goes_away_is_not_done(in_cloud, cloud, name):
    def reason():
        return cloud.conditions(name)["GPULayoutApplied"]["reason"]

    site, placement = in_cloud, cloud.placement
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-8Q}")
    with Proxy(placement) as proxy:
        site.agent.configure(placement={"endpoint": proxy.url})
        site.driver.after_effect = lambda: setattr(proxy, "before", lambda *_: 503)
        site.apply("{vgpu: A2-4Q}", status=3)
        assert (site.driver.vgpus(GPU), free_vgpus(placement, name)) == ({"A2-4Q": 4}, 0)
        assert reason() == "Waiting"
        rerun = site.run("layout", "apply")
        assert (rerun.status, "may still keep" in rerun.err) == (3, True)
        assert "Nothing to change" not in rerun.out
        assert reason() == "Waiting"
        proxy.before = lambda *_: None
        site.apply()
    assert (free_vgpus(placement, name), site.states()) == (4, {GPU: "applied"})
    assert reason() == "Applied"
