"""After a reboot, guests get back the very vGPUs that they had."""

import json
import shutil
import subprocess
import threading

import pytest

from lab import guests, paths
from lab.servers.base import unused_port
from lab.stepping import SteppedService
from node_agent.agent.tasks import Tasks
from node_agent.features.layout.reshaping import Reshaping
from node_agent.features.layout.state import record_file, restart_file

GPU, OTHER = "0000:17:00.0", "0000:3b:00.0"
NOVAS = "11111111-2222-4333-8444-555555555555"


def define(site, name, *devices, folder="etc/libvirt/qemu"):
    """Put a guest in libvirt's folder, and make libvirt itself unreachable."""
    text = guests.domain(name, *devices, running=False)
    site.driver.host.write(site.driver.host.root / folder, **{f"{name}.xml": text})
    site.agent.configure(libvirt={"uri": "test:///absent.xml"})


def create(site, parent, kind, name):
    (site.driver.host.path(parent) / "mdev_supported_types" / kind / "create").write_text(name)
    site.driver.settle()


@pytest.mark.parametrize("flags", [[], ["--boot"]])
def test_an_mdev_of_novas_comes_back_on_its_parent_with_placement_down(in_cloud, flags):
    site = in_cloud
    site.driver.add(GPU, "A2")
    site.apply("{vfs: 16}")
    create(site, "0000:17:01.3", "nvidia-746", NOVAS)
    site.agent.set_guests(guests.domain("tenant", NOVAS, running=False))
    site.run("sync")
    site.driver.reboot()
    site.agent.configure(placement={"endpoint": f"http://127.0.0.1:{unused_port()}"})
    if flags:
        define(site, "tenant", NOVAS)
    assert site.apply(flags=flags) == ["enable VFs", "create vGPU"]
    assert site.mdevs() == {NOVAS: "0000:17:01.3"}


def test_with_the_state_lost_the_allocation_names_the_parent(in_cloud, placement):
    site = in_cloud
    tenant = f"tenant-{site.agent.name}"  # Placement's consumers are shared by all tests.
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-4Q}")
    placement.allocate(f"{site.agent.name}_pci_0000_17_00_6", guests.guest_id(tenant), VGPU=1)
    site.agent.set_guests(guests.domain(tenant, NOVAS, running=False))
    site.driver.reboot()
    shutil.rmtree(site.agent.state_path)
    site.apply()
    assert (site.mdevs()[NOVAS], site.driver.vgpus(GPU)) == ("0000:17:00.6", {"A2-4Q": 4})


@pytest.mark.mig
@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("A2", "vgpu: A2-4Q", "vgpu: A2-8Q"),
        ("A100", "vgpu: {A100-1-5C: 1, A100-2-10C: 2}", "passthrough: true"),
        ("L40S", "vgpu: {L40S-4Q: 3, L40S-24Q: 1}", "vgpu: L40S-12Q"),
    ],
)
def test_a_guest_gets_what_it_had_although_the_layout_has_changed(site, model, before, after):
    card = site.driver.add(GPU, model)
    site.apply(f"{{{before}}}")
    had = dict(card.vgpus)
    define(site, "tenant", max(had))
    site.driver.reboot()
    site.apply(f"{{{after}}}", flags=["--boot"], status=1)
    assert card.vgpus == had
    assert f"{GPU} is waiting" in site.errors
    assert list(site.fences()) == [GPU]


@pytest.mark.mig
def test_whole_cards_and_plain_vfs_come_back_for_their_guests(site, host):
    site.driver.add(GPU, "H100")
    site.driver.add_flex(OTHER)
    site.apply("{passthrough: true}", "{model: Flex 170, vfs: 4}")
    define(site, "tenant", GPU, "0000:3b:00.7")
    site.driver.reboot()
    site.apply(flags=["--boot"])
    assert (site.driver.driver_of(GPU), host.path("0000:3b:00.7").exists()) == ("vfio-pci", True)


def test_a_free_mdev_makes_way_for_a_guests_beside_a_running_guest(site):
    site.driver.add(GPU, "T4")
    site.apply("{vgpu: T4-4Q}")
    busy = min(site.mdevs())
    site.agent.set_guests(guests.domain("busy", busy), guests.domain("moved", NOVAS, running=False))
    assert site.apply() == ["remove vGPU", "create vGPU"]
    assert {busy, NOVAS} < site.mdevs().keys()


def test_a_late_driver_is_waited_for_but_not_for_ever(site):
    site.driver.add(GPU, "A2")
    site.driver.add_flex(OTHER)
    site.want("{vgpu: A2-8Q}", "{model: Flex 170, vfs: 2}")
    site.driver.reboot(with_driver=False)
    site.agent.configure(layout={"driver_wait": 0.6})
    assert site.apply(flags=["--boot"], status=1) == ["enable VFs"]
    assert f"{GPU} is waiting. Its vendor's driver is not loaded" in site.errors

    site.agent.configure(layout={"driver_wait": 60})
    late = threading.Timer(1, site.driver.load)
    late.start()
    site.apply(flags=["--boot"])
    late.join()
    assert site.driver.vgpus(GPU) == {"A2-8Q": 2}


def test_a_driver_that_comes_while_another_card_is_changed_is_not_missed(site, monkeypatch):
    site.driver.add(GPU, "A2")
    site.driver.add_flex(OTHER)
    site.want("{vgpu: A2-8Q}", "{model: Flex 170, vfs: 2}")
    site.driver.reboot(with_driver=False)
    reshape = Reshaping.run

    def reshape_while_the_driver_loads(self, steps):
        reshape(self, steps)
        if not site.driver.is_loaded:
            site.driver.load()

    monkeypatch.setattr(Reshaping, "run", reshape_while_the_driver_loads)
    site.apply(flags=["--boot"])
    assert site.driver.vgpus(GPU) == {"A2-8Q": 2}


def test_a_card_whose_driver_falters_as_it_is_acquired_is_tried_again(site, host, monkeypatch):
    site.driver.add_flex(OTHER)
    site.want("{vfs: 2}")
    site.driver.reboot()
    save, faltered = Tasks._save, []

    def save_without_the_driver_once(self, *arguments, **keywords):
        if faltered:
            return save(self, *arguments, **keywords)
        faltered.append(True)
        host.bind(OTHER, None)
        try:
            return save(self, *arguments, **keywords)
        finally:
            host.bind(OTHER, "xe")

    monkeypatch.setattr(Tasks, "_save", save_without_the_driver_once)
    assert site.apply(flags=["--boot"]) == ["enable VFs"]


def test_a_broken_file_costs_no_guest_its_vgpu(site):
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-8Q}")
    had = site.mdevs()
    define(site, "tenant", min(had))
    site.driver.reboot()
    site.apply("{vpgu: A2-4Q}", flags=["--boot"], status=2)
    assert site.mdevs() == had


def run_the_service(site):
    with SteppedService(site.agent.config) as service:
        service.step()
    site.driver.settle()


@pytest.mark.parametrize("by", ["boot unit", "service"])
@pytest.mark.parametrize("file", ["picks another card", "is broken", "has no such layout"])
def test_a_stopped_guest_gets_its_vgpu_back_whatever_the_file_says(site, host, by, file):
    mdevs, typed = site.driver.add(GPU, "T4"), site.driver.add(OTHER, "L40S")
    site.driver.add("0000:5e:00.0", "P40")
    site.driver.add_flex("0000:86:00.0")
    site.want("{model: P40, vgpu: {P40-6Q: 1}}")
    if file == "is broken":
        site.file.write_text("{")
    site.agent.configure(layout={"name": "other" if file == "has no such layout" else None})
    # Someone else has set these cards up.
    create(site, GPU, "nvidia-232", NOVAS)
    subprocess.run([site.driver.options["sriov_manage"], "-e", OTHER], check=True)
    (host.path(typed.vfs[3]) / "nvidia/current_vgpu_type").write_text("1153")
    (host.path("0000:86:00.0") / "sriov_numvfs").write_text("3")
    site.driver.settle()
    had = dict(mdevs.vgpus), dict(typed.vgpus)
    devices = NOVAS, typed.vfs[3], "0000:86:00.5"
    site.agent.set_guests(guests.domain("tenant", *devices, running=False))
    run_the_service(site)

    site.driver.reboot()
    if by == "service":
        run_the_service(site)
    else:
        define(site, "tenant", *devices)
        site.run("layout", "apply", "--boot")
    assert ((mdevs.vgpus, typed.vgpus), site.fences()) == (had, {})
    assert host.path("0000:86:00.5").exists()


def test_a_card_that_no_entry_picks_and_no_guest_needs_is_left_alone(site):
    site.driver.add(GPU, "T4")
    site.file.write_text("{version: 1, layouts: {a: []}}")
    create(site, GPU, "nvidia-232", NOVAS)
    run_the_service(site)
    site.driver.reboot()
    effects = site.driver.effects
    run_the_service(site)
    assert (site.apply(), site.driver.effects, site.states()) == ([], effects, {GPU: "unmanaged"})


@pytest.mark.parametrize(
    "folder",
    [
        "var/lib/libvirt/ch",
        "var/lib/docker/volumes/nova_libvirt_qemu/_data",
        "srv/named",
        "srv/known-to-nobody",
    ],
)
def test_a_guest_keeps_its_card_wherever_it_is_defined(site, host, folder):
    site.driver.add(GPU, "T4")
    site.agent.configure(libvirt={"definition_folders": "/srv/named/"})
    site.apply("{passthrough: true}")
    site.agent.set_guests(guests.domain("tenant", GPU))
    site.run("sync")
    (host.root / "etc/libvirt/qemu").mkdir(parents=True)
    define(site, "tenant", GPU, folder=folder)
    site.driver.reboot()
    assert site.apply("{vgpu: T4-4Q}", flags=["--boot"], status=1) == ["bind"], site.errors
    assert site.driver.driver_of(GPU) == "vfio-pci"
    why = "definition_folders" if "nobody" in folder else "held by the guest tenant"
    assert why in site.errors


def test_the_boot_unit_comes_before_every_deployers_units():
    lines = (paths.PROJECT / "systemd/node-agent-layout.service").read_text().splitlines()
    later = {unit for line in lines if line.startswith("Before=") for unit in line[7:].split()}
    names = ("kolla-nova_compute-container", "kolla-nova_libvirt-container", "edpm_nova_compute")
    assert {f"{name}.service" for name in (*names, "tripleo_nova_compute", "virtchd")} <= later


def test_once_libvirt_has_started_boot_gives_no_rights(site, host):
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-8Q}")
    (host.root / "etc/libvirt/qemu").mkdir(parents=True)
    host.write(host.root / "run", **{"libvirtd.pid": 1})
    site.agent.set_guests(guests.domain("transient", min(site.mdevs())))
    assert site.apply("{vgpu: A2-4Q}", flags=["--boot"], status=1) == []


def test_with_unknown_guests_a_boot_adds_and_undoes_nothing(site):
    site.driver.add(GPU, "A2")
    site.apply("{vgpu: A2-8Q}", flags=["--boot"])
    assert site.apply("{vgpu: A2-4Q}", flags=["--boot"], status=1) == []
    assert "/etc/libvirt/qemu" in site.errors


def test_the_record_of_version_1_opens_whole(site):
    site.driver.add(GPU, "L40S")
    site.agent.state_path.mkdir()
    stored = shutil.copy(paths.TEST_DATA / "layout-v1.json", site.agent.state_path / "layout.json")
    record = record_file(site.agent.state_path).read()
    stored.unlink()
    record_file(site.agent.state_path).update(lambda _: record)
    expected = json.loads((paths.TEST_DATA / "layout-v1.json").read_text()) | {"version": 2}
    for card in expected["cards"].values():  # The state has these now.
        del card["touched"], card["vfsBefore"], card["failure"]
        card |= {"vfs": 0, "awaitsNova": None, "order": None, "declined": None}
    assert json.loads(stored.read_text()) == expected
    define(site, "tenant", "0000:17:01.1")
    site.apply("{vgpu: L40S-48Q}", flags=["--boot"], status=1)
    assert {vf: each.id for vf, each in site.driver.cards[GPU].vgpus.items()} == {
        "0000:17:01.1": "1153"
    }


@pytest.mark.parametrize(
    ("name", "sample", "open_file"),
    [
        ("layout.json", "layout-v2.json", record_file),
        ("restart.json", "restart-v1.json", restart_file),
    ],
)
def test_a_record_of_the_newest_version_opens_whole(tmp_path, name, sample, open_file):
    stored = shutil.copy(paths.TEST_DATA / sample, tmp_path / name)
    record = open_file(tmp_path).read()
    stored.unlink()
    open_file(tmp_path).update(lambda _: record)
    assert json.loads(stored.read_text()) == json.loads((paths.TEST_DATA / sample).read_text())


def test_a_corrupt_record_is_set_aside(site):
    site.driver.add(GPU, "T4")
    site.apply("{vgpu: T4-4Q}")
    (site.agent.state_path / "layout.json").write_text("{")
    assert site.apply() == []
    assert "layout.json.corrupt-" in site.run("discover").err


def test_a_boot_gives_no_new_shape_to_a_card_that_had_an_allocation(in_cloud, placement, name):
    site = in_cloud
    site.driver.add(GPU, "T4")
    site.apply("{passthrough: true}")
    placement.allocate(f"{name}_{GPU}", CUSTOM_PCI_10DE_1EB8=1)
    site.apply("{vgpu: T4-4Q}", status=1)
    (site.driver.host.root / "etc/libvirt/qemu").mkdir(parents=True)
    site.driver.reboot()
    assert site.apply(flags=["--boot"], status=1) == ["bind"]
    assert site.driver.driver_of(GPU) == "vfio-pci"
