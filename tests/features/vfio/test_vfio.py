import concurrent.futures
import contextlib
import json
import os
import shutil

import libvirt
import pytest

from lab import guests, hosts, pci_bus
from lab.agent import Agent
from lab.waiting import until
from node_agent.host.libvirt import documents

GPU, AUDIO, BRIDGE, OTHER = "0000:41:00.0", "0000:41:00.1", "0000:40:01.0", "0000:42:00.0"
BEFORE = ["nouveau", "snd_hda_intel", "pcieport"]


@pytest.fixture
def agent(host, tmp_path):
    for address, pci_class, driver in zip(
        (GPU, AUDIO, BRIDGE), ("030000", "040300", "060400"), BEFORE, strict=True
    ):
        host.add(address, "10de:26b1", pci_class, driver=driver, group=50)
    made = Agent(tmp_path / "agent", "hv", host.root, None, None)
    made.set_guests()
    return made


@pytest.fixture
def vfio(cli, agent):
    def run(action, *arguments, status=0):
        done = cli(
            "--config-file", agent.config, "vfio", action, GPU, "--format", "json", *arguments
        )
        assert done.status == status, done.err
        return done.err if status else [tuple(c.values()) for c in json.loads(done.out)["changes"]]

    return run


def drivers(host):
    links = (host.path(each) / "driver" for each in (GPU, AUDIO, BRIDGE))
    return [link.resolve().name if link.exists() else None for link in links]


def overrides(host):
    return {(host.path(each) / "driver_override").read_text().strip() for each in (GPU, AUDIO)}


def test_the_group_moves_without_its_bridge_and_comes_back(host, vfio):
    with pci_bus.running(host):
        moved = [(GPU, "nouveau", "vfio-pci"), (AUDIO, "snd_hda_intel", "vfio-pci")]
        assert (vfio("bind", "--dry-run"), drivers(host)) == (moved, BEFORE)
        assert (vfio("bind"), vfio("bind")) == (moved, [])
        assert (drivers(host), overrides(host)) == (
            ["vfio-pci", "vfio-pci", "pcieport"],
            {"vfio-pci"},
        )
        assert (len(vfio("restore")), vfio("restore")) == (2, [])
    assert (drivers(host), overrides(host)) == (BEFORE, {""})


def test_the_most_specific_variant_driver_is_taken(host, vfio):
    host.write(GPU, modalias="pci:v000010DEd000026B1sv000010DEsd000016A1bc03sc00i00")
    aliases = (
        "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\n"
        "alias vfio_pci:v000010DEd000026B1sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci"
    )
    host.write(host.root / "lib/modules/6.12.0", **{"modules.alias": aliases})
    assert [new for *_, new in vfio("bind", "--dry-run")] == ["nvgrace_gpu_vfio_pci", "vfio-pci"]
    with pci_bus.running(host):
        assert "modprobe nvgrace_gpu_vfio_pci" in vfio("bind", status=1)
    assert drivers(host) == BEFORE


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda host, agent: agent.set_guests(guests.domain("g", AUDIO, running=False)),
            "held by the guest g",
        ),
        (lambda host, agent: agent.configure(libvirt={"uri": None}), "guests are unknown"),
        (lambda host, _: host.add(OTHER, "144d:a80a", "010802", driver="nvme", group=50), "disk"),
        (
            lambda host, _: host.add(OTHER, "15b3:101d", "020000", driver="mlx5", group=50),
            "network",
        ),
        (lambda host, _: host.write(GPU, boot_vga=1), "console"),
        (lambda host, _: host.add_vfs(GPU, 2), "2 VFs"),
        (
            lambda host, _: (
                host.add_mdev_types(GPU, hosts.T4_PROFILES),
                host.add_mdev(GPU, "nvidia-230"),
            ),
            "1 mdev",
        ),
        (lambda host, _: (host.path(GPU) / "iommu_group").unlink(), "no IOMMU group"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(host, agent, vfio, spoil, cause):
    spoil(host, agent)
    with pci_bus.running(host):
        assert cause in vfio("bind", status=1)
    assert (drivers(host), overrides(host)) == (BEFORE, {"(null)"})


def test_a_member_that_fails_takes_the_others_back(host, vfio):
    with pci_bus.running(host, refusing=[(AUDIO, "vfio-pci")]):
        assert "Nothing stays changed" in vfio("bind", status=1)
    assert (drivers(host), overrides(host)) == (BEFORE, {""})


def test_an_unbind_that_hangs_times_out_and_restore_finishes_the_job(host, agent, vfio):
    agent.configure(lifecycle={"device_timeout": 1})
    unbind = host.root / "sys/bus/pci/drivers/snd_hda_intel/unbind"
    with pci_bus.running(host):
        os.mkfifo(unbind.with_name("pipe"))
        unbind.with_name("pipe").rename(unbind)
        assert "vfio restore" in vfio("bind", status=1)
        assert drivers(host) == BEFORE
        host.bind(AUDIO, None)  # The kernel gets there in the end.
        assert vfio("restore") == [(AUDIO, None, "snd_hda_intel")]
    assert (drivers(host), overrides(host)) == (BEFORE, {""})


def test_the_service_binds_at_its_start_for_a_guest_that_waits(host, agent, vfio):
    agent.configure(vfio={"bind": "41:00.0"})
    agent.set_guests(guests.domain("g", GPU, running=False))
    with pci_bus.running(host), agent.running():
        until(lambda: "snd_hda_intel -> vfio-pci" in agent.log())
        assert "held by the guest" in vfio("restore", status=1)
    assert drivers(host) == ["vfio-pci", "vfio-pci", "pcieport"]


def test_libvirt_accepts_the_hostdev(cli, agent):
    done = cli("--config-file", agent.config, "vfio", "hostdev", GPU)
    assert (AUDIO in done.err, "managed='yes'" in done.out) == (True, True)
    with contextlib.closing(libvirt.open("test:///default")) as connection:
        xml = guests.domain("g").replace("<devices>", f"<devices>{done.out}")
        domain = connection.defineXMLFlags(xml, libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
        held = documents.parse_guest([domain.XMLDesc()], False).pci_devices
        domain.undefine()
    assert list(map(str, held)) == [GPU]


@pytest.mark.parametrize("node", ["/dev/nvidia3", "/dev/dri/renderD128", "/dev/snd/controlC1"])
@pytest.mark.parametrize("how", ["fd", "map_files"])
def test_a_card_that_a_process_has_open_is_refused_before_anything_moves(host, vfio, node, how):
    host.write(host.root / f"proc/driver/nvidia/gpus/{GPU}", information="Device Minor: \t 3")
    host.write(host.path(GPU) / "drm/renderD128")
    host.write(host.path(AUDIO) / "sound/card1/controlC1")
    for pid, comm, held in ((812, "nv-hostengine", node), (813, "other", "/dev/nvidia30")):
        host.write(host.root / f"proc/{pid}", comm=comm)
        host.write(host.root / f"proc/{pid}/{how}")
        (host.root / f"proc/{pid}/{how}/7").symlink_to(held)
    with pci_bus.running(host):
        refusal = vfio("bind", status=1)
        assert ("nv-hostengine (pid 812)" in refusal, "813" in refusal) == (True, False)
        assert (drivers(host), overrides(host)) == (BEFORE, {"(null)"})
        shutil.rmtree(host.root / "proc/812")
        assert len(vfio("bind")) == 2


def test_nvidias_unbind_lock_finds_a_process_that_is_out_of_sight(host, vfio):
    lock = host.root / f"proc/driver/nvidia/gpus/{GPU}/unbindLock"
    lock.parent.mkdir(parents=True)
    os.mkfifo(lock)

    def driver(answer):
        assert lock.read_text() == "1\n"
        lock.write_text(answer)

    with pci_bus.running(host), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(driver, "0\n")
        assert ("cannot see" in vfio("bind", status=1), drivers(host)) == (True, BEFORE)
        pool.submit(driver, "1\n")
        assert len(vfio("bind")) == 2
