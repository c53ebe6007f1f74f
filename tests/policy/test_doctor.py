"""Each test breaks a healthy host in one way, and expects just that finding."""

import json
import re

import libvirt
import pytest

from lab import guests, hosts, paths
from lab.inifile import write_ini
from node_agent.model.finding import Code

A2, A100, OTHER = "0000:17:00.0", "0000:b1:00.0", "0000:41:00.0"
VFS = "0000:17:00.4,0000:17:00.5,0000:17:00.6,0000:17:00.7"
UUID = "7c0e5d1a-0000-4000-8000-000000000001"
SPEC = '{"vendor_id": "10de", "product_id": "20f1"}'
HEALTHY = f"""\
[pci]
report_in_placement = true
device_spec = {SPEC}
alias = {{"name": "a100", "vendor_id": "10de", "product_id": "20f1"}}
[devices]
enabled_mdev_types = nvidia-746
[mdev_nvidia-746]
device_addresses = {VFS}
"""


def spec(**tags):
    return f"[pci]\ndevice_spec = {json.dumps(tags)}\n"


def alias(**tags):
    return f"[pci]\nalias = {json.dumps({'name': 'extra', 'vendor_id': '10de', **tags})}\n"


def typed_l40s(host):
    vfs = hosts.add_l40s(host, OTHER)
    for vf in vfs:
        host.add_vendor_vfio(vf, {}, current=1150)
    return vfs


@pytest.fixture
def findings(cli, mixed, tmp_path):
    def run(text=HEALTHY, parts=(), devices=None, **sections):
        (tmp_path / "nova.conf").write_text(text)
        listed = guests.node_devices(mixed) if devices is None else devices
        settings = {
            "DEFAULT": {"state_path": tmp_path / "state"},
            "libvirt": {"uri": guests.driver_uri(tmp_path / "node.xml", (*listed, *parts))},
            "nova": {"config_files": tmp_path / "nova.conf"},
        }
        for section, options in sections.items():
            settings[section] = settings.get(section, {}) | options
        config = write_ini(tmp_path / "agent.conf", settings)
        done = cli("--config-file", config, "doctor", "--sysroot", mixed.root, "--format", "json")
        found = json.loads(done.out)["findings"]
        assert done.status == any(each["severity"] == "error" for each in found)
        assert all(each["message"] and each["remedy"] for each in found)
        assert not (tmp_path / "state").exists()
        return found

    return run


@pytest.fixture
def doctor(findings):
    def run(*arguments, **options):
        found = findings(*arguments, **options)
        return [(f["code"], f["device"]) for f in found if f["severity"] != "info"]

    return run


def test_a_healthy_host_has_nothing_but_a_note_on_what_was_not_checked(findings):
    held = (guests.domain("a", hosts.MDEV), guests.domain("b", A100, running=False))
    assert [each["code"] for each in findings(parts=held)] == ["PLACEMENT_NOT_CHECKED"]


def test_with_nothing_to_reach_it_says_so(cli, mixed):
    done = cli("doctor", "--sysroot", mixed.root)
    assert done.status == 0
    assert re.findall(r"INFO (\w+)_NOT_CHECKED", done.out) == ["NOVA", "LIBVIRT", "PLACEMENT"]


def test_no_recording_has_a_problem_by_itself(shared, cli):
    for tarball in shared.glob("hosts/*.tar.gz"):
        assert cli("doctor", "--sysroot", tarball).out.endswith("0 errors, 0 warnings.\n")


def test_every_code_is_in_the_manual():
    manual = (paths.PROJECT / "docs/reference/doctor.md").read_text()
    rows = [row.split("|")[2:] for row in manual.partition("## The codes")[2].splitlines()]
    listed = {
        code: severity
        for row in rows
        for severity, cell in zip(("error", "warning", "info"), row, strict=False)
        for code in re.findall("`([A-Z_]+)`", cell)
    }
    assert listed == {code.name: code.severity for code in Code}


def test_no_iommu_group(doctor, mixed):
    mixed.add(OTHER, "10de:20f1", group=False)
    assert doctor() == [("IOMMU_GROUP_MISSING", OTHER)]


@pytest.mark.parametrize(
    ("pci_class", "driver", "extra", "code"),
    [
        ("040300", "snd_hda_intel", "", "IOMMU_GROUP_NOT_VIABLE"),
        (
            "040300",
            "snd_hda_intel",
            spec(address="41:00.1", managed="no"),
            "IOMMU_GROUP_NOT_VIABLE",
        ),
        ("040300", "snd_hda_intel", spec(address="41:00.1") + alias(product_id="22ba"), None),
        ("0c0330", "xhci_hcd", spec(vendor_id="10de", product_id="22ba"), "IOMMU_GROUP_NOT_VIABLE"),
        ("040300", "vfio-pci", "", None),
        ("060400", "pcieport", "", None),
        ("010802", "nvme", spec(address="41:00.1"), "IOMMU_GROUP_HAS_HOST_DEVICE"),
        ("020000", "ice", "", "IOMMU_GROUP_HAS_HOST_DEVICE"),
    ],
)
def test_a_group_member_on_a_host_driver(doctor, mixed, pci_class, driver, extra, code):
    mixed.add(OTHER, "10de:20f1", group=70)
    mixed.add("0000:41:00.1", "10de:22ba", pci_class, group=70, driver=driver)
    assert doctor(HEALTHY + extra) == ([(code, OTHER)] if code else [])


def test_an_unmanaged_gpu_on_its_host_driver(doctor, mixed):
    mixed.add(OTHER, "10de:2331", driver="nvidia")
    assert doctor(HEALTHY + spec(address=OTHER, managed="no")) == [
        ("UNMANAGED_DEVICE_NOT_BOUND", OTHER)
    ]


def test_no_vfio_node_unless_iommufd_has_one(doctor, mixed):
    (mixed.root / "dev/vfio" / (mixed.path(A100) / "iommu_group").resolve().name).unlink()
    assert doctor() == [("VFIO_NODE_MISSING", A100)]
    (mixed.path(A100) / "vfio-dev/vfio3").mkdir(parents=True)
    mixed.write(mixed.root / "dev/vfio/devices", vfio3="")
    assert doctor() == []


def test_a_passthrough_card_with_vfs_on(doctor, mixed):
    hosts.add_l40s(mixed, OTHER)
    assert doctor(HEALTHY + spec(address="41:00.0")) == [("PASSTHROUGH_PF_HAS_VFS", OTHER)]
    assert ("PF_AND_VFS_MATCHED", OTHER) in doctor(HEALTHY + spec(address=OTHER))


def test_a_gpu_off_the_bus(doctor, mixed):
    (mixed.path(A100) / "config").write_bytes(b"\xff" * 64)
    assert doctor() == [("GPU_OFF_BUS", A100)]


def test_a_garbled_attribute(doctor, mixed):
    devices = guests.node_devices(mixed)
    mixed.write(A100, numa_node="?")
    assert doctor(devices=devices) == [("DEVICE_UNREADABLE", None)]


@pytest.mark.parametrize(
    "nova",
    [
        HEALTHY,
        HEALTHY.replace(f"device_addresses = {VFS}", "max_instances = 4"),
        spec(address="0000:17:00.4", managed="no"),
        spec(address=A2, managed="no") + "report_in_placement = true\n",
    ],
)
def test_vfs_off_after_a_reboot(doctor, mixed, nova):
    mixed.remove_vfs(A2)
    assert doctor(nova) == [("VFS_DISABLED", A2)]


def test_nvidias_vfs_need_a_vgpu_and_amds_do_not(doctor, mixed):
    mixed.add("0000:45:00.0", "1002:74a1", "120000", driver="gim")
    mixed.add_vfs("0000:45:00.0", 2, product="74b5")
    mixed.add(OTHER, "10de:2235", driver="nvidia")
    mixed.add_vfs(OTHER, 2)
    assert doctor() == [("VFS_WITHOUT_VGPU", OTHER)]


@pytest.mark.parametrize("addresses", ["0000:41:00.4,0000:41:00.5", OTHER, ""])
def test_mdev_types_on_a_vendor_vfio_card(doctor, mixed, addresses):
    mixed.remove(A2)
    hosts.add_l40s(mixed, OTHER)
    assert doctor(HEALTHY.replace(VFS, addresses)) == [("MDEV_ON_VENDOR_VFIO", OTHER)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("nvidia-746", "nvidia-558", ("MDEV_TYPE_UNSUPPORTED", A2)),
        (VFS, A2, ("MDEV_ADDRESS_IS_PF", A2)),
        (VFS, "0000:99:00.4", ("MDEV_ADDRESS_UNKNOWN", None)),
        (VFS, "0000:02:00.0", ("MDEV_ADDRESS_UNKNOWN", None)),
    ],
)
def test_a_wrong_type_or_parent(doctor, old, new, expected):
    assert doctor(HEALTHY.replace(old, new)) == [expected, ("MDEV_TYPE_UNCONFIGURED", A2)]


def test_an_address_in_upper_case(doctor, mixed):
    hosts.add_t4(mixed, "0000:3b:00.0")
    nova = HEALTHY.replace("= nvidia-746", "= nvidia-746,nvidia-230")
    nova += "[mdev_nvidia-230]\ndevice_addresses = 0000:3B:00.0\n"
    assert doctor(nova) == [("MDEV_ADDRESS_UNKNOWN", "0000:3b:00.0")]


def test_more_vgpus_than_a_card_can_create(doctor, mixed):
    default = HEALTHY.replace(f"device_addresses = {VFS}\n", "")
    assert doctor(default) == [("VGPU_OVERCOMMITTED", A2)]
    assert doctor(default + "max_instances = 4\n") == []
    # The limit counts the whole host, so the first card takes all of it.
    hosts.add_a2(mixed, OTHER)
    assert doctor(default + "max_instances = 8\n") == [("VGPU_OVERCOMMITTED", A2)]


def test_two_types_that_do_not_fit_on_one_card(doctor, mixed):
    vfs = hosts.add_a2(mixed, OTHER)
    nova = HEALTHY.replace("= nvidia-746", "= nvidia-746,nvidia-745,nvidia-747")
    nova += (
        f"[mdev_nvidia-747]\ndevice_addresses = {vfs[0]}\n[mdev_nvidia-745]\ndevice_addresses = "
    )
    assert doctor(nova + ",".join(vfs[1:5])) == []
    assert doctor(nova + ",".join(vfs[1:6])) == [("VGPU_OVERCOMMITTED", OTHER)]


def test_a_defined_mdev_whose_parent_is_gone(doctor, mixed):
    defined = guests.mdev_node_device(UUID, "nvidia-746", "0000:99:00.4")
    assert doctor(parts=[defined]) == [("MDEV_DEFINITION_ORPHANED", None)]
    mixed.write(mixed.root / "etc/mdevctl.d/0000:17:00.5", **{UUID: "{}"})
    assert doctor() == []
    mixed.remove_vfs(A2)
    assert doctor() == [("VFS_DISABLED", A2)]


def test_a_guest_whose_mdev_or_device_is_missing(doctor):
    defined = guests.mdev_node_device(UUID, "nvidia-746", "0000:17:00.5")
    assert doctor(parts=[guests.domain("a", UUID, running=False)]) == [("GUEST_MDEV_MISSING", None)]
    assert doctor(parts=[guests.domain("a", UUID, running=False), defined]) == [
        ("GUEST_MDEV_MISSING", A2)
    ]
    assert doctor(parts=[guests.domain("a", UUID), defined]) == [("GUEST_MDEV_MISSING", A2)]
    assert doctor(parts=[guests.domain("a", OTHER)]) == [("GUEST_DEVICE_MISSING", None)]


def test_an_attached_device_that_no_spec_matches(doctor, mixed):
    mixed.add(OTHER, "10de:2331", driver="vfio-pci")
    assert doctor(parts=[guests.domain("a", OTHER)]) == [("GUEST_DEVICE_UNMATCHED", OTHER)]


def test_a_spec_that_matches_nothing(findings, doctor):
    swapped = findings(HEALTHY + spec(vendor_id="20f1", product_id="10de"))[0]
    assert (swapped["code"], swapped["severity"]) == ("DEVICE_SPEC_UNMATCHED", "warning")
    assert re.search(r"nova\.conf:10: .* swapped", swapped["message"])
    assert doctor(HEALTHY + spec(vendor_id="15b3", physical_network="physnet1")) == []


def test_a_card_offered_both_whole_and_as_vgpu(doctor, mixed):
    hosts.add_t4(mixed, OTHER)
    nova = HEALTHY.replace("= nvidia-746", "= nvidia-746,nvidia-230") + spec(address=OTHER)
    assert doctor(nova) == [("GPU_OFFERED_TWICE", OTHER)]


def test_an_alias_that_can_match_nothing(findings, doctor, mixed):
    mixed.add(OTHER, "10de:2331", driver="vfio-pci", sriov_totalvfs=32)
    nova, unmatched = HEALTHY + spec(address=OTHER), [("ALIAS_UNMATCHED", OTHER)]
    right = alias(product_id="2331", device_type="type-PF")
    assert doctor(nova + right) == []
    assert doctor(HEALTHY + right) == unmatched
    assert "type-PF" in findings(nova + alias(product_id="2331"))[0]["message"]

    nova += "[filter_scheduler]\npci_in_placement = true\n"
    for tags in ({"resource_class": "big"}, {"traits": "big"}, {"live_migratable": "yes"}):
        assert doctor(nova + alias(product_id="2331", device_type="type-PF", **tags)) == unmatched


def test_an_alias_for_other_hosts_is_no_error_while_this_hosts_gpus_have_theirs(doctor):
    assert doctor(HEALTHY + alias(product_id="2330")) == []
    assert doctor(HEALTHY.replace('"20f1"}\n[', '"20b5"}\n[')) == [("ALIAS_UNMATCHED", None)]
    assert doctor(HEALTHY + alias(product_id="1e04")) == []
    assert doctor(spec(address=A100) + alias(vendor_id="15b3", product_id="101e")) == [
        ("MDEV_TYPE_UNCONFIGURED", A2),
        ("PASSTHROUGH_NOT_IN_PLACEMENT", A100),
    ]


def test_live_migratable_in_the_spec_but_not_the_alias(doctor):
    nova = HEALTHY.replace(SPEC, '{"address": "b1:00.0", "live_migratable": "yes"}')
    assert doctor(nova) == [("ALIAS_NOT_LIVE_MIGRATABLE", A100)]


def test_live_migratable_with_an_old_qemu(findings, monkeypatch):
    monkeypatch.setattr(libvirt.virConnect, "getType", lambda _: "QEMU")
    monkeypatch.setattr(libvirt.virConnect, "getLibVersion", lambda _: 10_000_000)
    monkeypatch.setattr(libvirt.virConnect, "getVersion", lambda _: 8_002_001)
    first = findings(HEALTHY.replace(SPEC, '{"address": "b1:00.0", "live_migratable": "no"}'))[0]
    assert first["code"] == "LIVE_MIGRATABLE_UNSUPPORTED"
    assert "QEMU 8.2.2, and this host has 8.2.1" in first["message"]


def test_mdevs_on_cloud_hypervisor(doctor, tmp_path):
    uri = f"ch+unix:///system?socket={tmp_path}/absent"
    assert doctor(libvirt={"uri": uri}) == [("MDEV_ON_CLOUD_HYPERVISOR", None)]


def test_vfs_that_nova_refuses_to_pool(doctor, mixed):
    one, two = typed_l40s(mixed)
    first = HEALTHY + spec(address=one, managed="no")
    for tag, code in (
        ({"resource_class": "x"}, "VFS_MIXED"),
        ({"one_time_use": "no"}, "ONE_TIME_USE_ON_VF"),
    ):
        assert doctor(first + spec(address=two, managed="no", **tag)) == [(code, OTHER)]


def test_passthrough_without_report_in_placement(doctor):
    assert doctor(HEALTHY.replace("= true", "= false")) == [
        ("PASSTHROUGH_NOT_IN_PLACEMENT", A100),
        ("PASSTHROUGH_NOT_IN_PLACEMENT", "0000:ca:00.0"),
    ]


def test_libvirts_node_devices_differ(doctor, mixed):
    stale = guests.node_devices(mixed)
    mixed.remove("0000:ca:00.0")
    hosts.add_a100(mixed, OTHER)
    mixed.add_mdev("0000:17:00.5", "nvidia-746")
    assert {device for code, device in doctor(devices=stale) if code == "LIBVIRT_DIFFERS"} == {
        A2,
        OTHER,
        None,
    }


def test_a_wrong_or_missing_file_is_the_only_finding(doctor, tmp_path):
    held = [guests.domain("a", A100)]
    assert doctor(HEALTHY.replace(SPEC, "{"), parts=held) == [("DEVICE_SPEC_INVALID", None)]
    absent = {"config_files": tmp_path / "absent.conf"}
    assert doctor(parts=held, nova=absent) == [("NOVA_CONFIG_MISSING", None)]


def test_the_fleets_aliases_for_a_card_that_is_used_otherwise_here(doctor, mixed):
    assert doctor(HEALTHY + alias(product_id="25b6", device_type="type-PF")) == []
    vf = typed_l40s(mixed)[0]
    nova = HEALTHY + "[filter_scheduler]\npci_in_placement = true\n"
    nova += spec(address=vf, managed="no", resource_class="big")
    small = alias(name="small", product_id="26b9", resource_class="small")
    assert doctor(nova + small) == [("ALIAS_UNMATCHED", OTHER)]
    assert doctor(nova + small, nova={"other_aliases": "small"}) == []
    assert doctor(nova + small + alias(product_id="26b9", resource_class="big")) == []


def test_a_host_without_gpus_may_have_the_fleets_aliases(doctor, mixed):
    for address in (A2, A100, "0000:ca:00.0"):
        mixed.remove(address)
    assert doctor(alias(product_id="20f1")) == []


@pytest.mark.parametrize(
    ("driver", "code"), [("nvidia", "IOMMU_GROUP_NOT_VIABLE"), ("vfio-pci", "IOMMU_GROUP_SHARED")]
)
def test_two_gpus_in_one_group(doctor, mixed, driver, code):
    for address in (OTHER, "0000:42:00.0"):
        mixed.add(address, "10de:20f1", driver=driver, group=70)
    assert doctor() == [(code, OTHER), (code, "0000:42:00.0")]


def test_vfs_in_their_cards_group(doctor, mixed):
    mixed.add(OTHER, "8086:56c0", "038000", driver="i915", group=70)
    (vf,) = mixed.add_vfs(OTHER, 1, group=70)
    assert doctor(HEALTHY + spec(address=vf)) == [("IOMMU_GROUP_NOT_VIABLE", OTHER)]


def test_vendor_vfio_functions_without_a_vgpu_or_with_different_ones(doctor, mixed):
    one, two = hosts.add_l40s(mixed, OTHER)
    broad = HEALTHY + spec(address={"bus": "41", "function": "[4-7]"}, managed="no")
    mixed.add_vendor_vfio(one, {}, current=1155)
    assert doctor(broad) == [("VF_WITHOUT_VGPU_TYPE", OTHER)]
    mixed.add_vendor_vfio(two, {})
    assert doctor(broad) == [("VGPU_OVERCOMMITTED", OTHER)]
    mixed.add_vendor_vfio(two, {}, current=1150)
    assert doctor(broad) == [("VF_TYPES_MIXED", OTHER)]
    promised = spec(address=two, managed="no", resource_class="CUSTOM_VGPU_NVIDIA_1155")
    assert doctor(HEALTHY + promised) == [("VF_TYPES_MIXED", OTHER)]


def test_a_limit_that_leaves_a_whole_card_out(doctor, mixed):
    hosts.add_t4(mixed, OTHER)
    nova = HEALTHY.replace("= nvidia-746", "= nvidia-746,nvidia-230") + "[mdev_nvidia-230]\n"
    assert doctor(nova + "max_instances = 16\n") == []
    assert doctor(nova + "max_instances = 8\n") == [("MAX_INSTANCES_TOO_LOW", OTHER)]
