"""A card on which no guest could start leaves scheduling, and returns when that is mended."""

import json
import shutil

import pytest

from lab import guests, hosts
from lab.agent import Agent
from lab.waiting import until

CARD, AUDIO = "0000:b1:00.0", "0000:b1:00.1"
A100 = "CUSTOM_PCI_10DE_20F1"


@pytest.fixture
def nova_conf(tmp_path):
    def write(*specs):
        lines = (f"device_spec = {json.dumps(each)}\n" for each in specs)
        (tmp_path / "nova.conf").write_text(f"[pci]\nreport_in_placement = true\n{''.join(lines)}")

    write({"address": CARD, "managed": "no"})
    return write


@pytest.fixture
def agent(placement, host, name, tmp_path, nova_conf):
    host.add(CARD, "10de:20f1", driver="vfio-pci", group=70)
    placement.create(name, VCPU=64)
    placement.create(f"{name}_{CARD.upper()}", name, **{A100: 1})
    made = Agent(tmp_path / "agent", name, host.root, None, placement)
    made.configure(nova={"config_files": tmp_path / "nova.conf"})
    made.set_guests()
    return made


@pytest.fixture
def is_open(cli, placement, agent, name):
    def after_sync():
        assert cli("--config-file", agent.config, "sync").status == 0
        return bool(placement.candidates(name, f"{A100}:1"))

    return after_sync


def lose_node(host):
    (host.root / "dev/vfio/70").unlink()
    return lambda: (host.root / "dev/vfio/70").touch()


def leave_on_host_driver(host):
    host.bind(CARD, "nouveau")
    return lambda: host.bind(CARD, "vfio-pci")


def add_audio(host):
    host.add(AUDIO, "10de:1aef", "040300", driver="snd_hda_intel", group=70)
    return lambda: host.bind(AUDIO, "pci_stub")


def add_network_card(host):
    host.add("0000:b2:00.0", "15b3:101d", "020000", driver="mlx5_core", group=70)
    return lambda: host.remove("0000:b2:00.0")


def lose_iommu(host):
    link = host.path(CARD) / "iommu_group"
    link.rename(link.with_name("hidden"))
    return lambda: link.with_name("hidden").rename(link)


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lose_node, "VFIO_NODE_MISSING"),
        (leave_on_host_driver, "UNMANAGED_DEVICE_NOT_BOUND"),
        (add_audio, "IOMMU_GROUP_NOT_VIABLE"),
        (add_network_card, "IOMMU_GROUP_HAS_HOST_DEVICE"),
        (lose_iommu, "IOMMU_GROUP_MISSING"),
    ],
)
def test_a_certain_finding_fences_until_it_is_gone(cli, agent, host, is_open, spoil, code):
    assert is_open()
    mend = spoil(host)
    assert not is_open()
    done = cli("--config-file", agent.config, "unfence", CARD, "--force", "--clear-faults")
    assert (done.status, code in done.err, is_open()) == (1, True, False)
    mend()
    assert is_open()


def test_doubts_fence_nothing(agent, host, nova_conf, is_open):
    shutil.rmtree(host.root / "dev/vfio")  # As in a container without that mount.
    assert is_open()
    host.bind(CARD, "vfio-pci")
    nova_conf({"vendor_id": "10de"})
    lose_node(host)
    add_audio(host)
    assert is_open()

    nova_conf({"address": CARD})
    agent.configure(libvirt={"uri": f"test://{host.root}/absent.xml"})
    assert is_open()
    agent.set_guests()
    agent.configure(health={"fencing": "report"})
    assert is_open()
    agent.configure(health={"fencing": "enforce"})
    assert not is_open()


def test_a_doubt_lifts_nothing_but_a_running_guest_does(agent, host, tmp_path, nova_conf, is_open):
    lose_node(host)
    assert not is_open()
    shutil.rmtree(host.root / "dev/vfio")
    assert not is_open()
    host.write(host.root / "dev/vfio", vfio="")
    (tmp_path / "nova.conf").write_text("[pci")
    assert not is_open()
    nova_conf({"address": CARD, "managed": "no"})
    agent.set_guests(guests.domain("tenant", CARD))
    assert is_open()
    agent.set_guests(guests.domain("tenant", CARD, running=False))
    assert not is_open()


def test_vfs_that_are_off_after_a_reboot_close_novas_providers(
    placement, agent, host, tmp_path, name
):
    a2 = "0000:17:00.0"
    hosts.add_a2(host, a2, 1)
    placement.create(f"{name}_pci_0000_17_00_4", name, VGPU=1)
    (tmp_path / "nova.conf").write_text(
        "[devices]\nenabled_mdev_types = nvidia-746\n"
        "[mdev_nvidia-746]\ndevice_addresses = 0000:17:00.4\n"
    )
    agent.json("sync")
    host.remove_vfs(a2)
    agent.json("sync")
    assert placement.candidates(name, "VGPU:1") == []
    host.add_vfs(a2, 1)
    host.add_mdev_types(a2, hosts.A2_PROFILES)
    agent.json("sync")
    assert placement.candidates(name, "VGPU:1", required="!CUSTOM_GPU_UNHEALTHY")


def test_the_service_lets_a_finding_settle_and_needs_no_second_event(placement, agent, host, name):
    agent.configure(discovery={"interval": 3600}, health={"interval": 3600, "grace": 2})
    with agent.running():
        until(lambda: "in sync" in agent.log())
        writes = placement.agent_writes()
        mend = leave_on_host_driver(host)
        agent.api.call("POST", "/v1/sync")
        mend()
        agent.api.call("POST", "/v1/sync")
        assert placement.agent_writes() == writes

        leave_on_host_driver(host)
        agent.announce_change()
        until(lambda: not placement.candidates(name, f"{A100}:1"))
        until(lambda: "is fenced until that finding is gone" in agent.log())
