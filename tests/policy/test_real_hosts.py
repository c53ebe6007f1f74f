"""Hosts as operators have them. `doctor` finds the one true cause, and `onboard` agrees."""

import json

import pytest

from lab import faults, guests, hosts
from lab.agent import Agent

CARD = "0000:41:00.0"
UUID = "7c0e5d1a-0000-4000-8000-000000000001"


def pci(*specs, report=True, aliases=()):
    lines = [f"device_spec = {json.dumps(each)}" for each in specs]
    lines += [f"alias = {json.dumps({'name': 'gpu'} | each)}" for each in aliases]
    return "\n".join(("[pci]", f"report_in_placement = {report}", *lines, ""))


def mdevs(kind, *addresses):
    section = f"[mdev_{kind}]\ndevice_addresses = {','.join(addresses)}\n" if addresses else ""
    return f"[devices]\nenabled_mdev_types = {kind}\n{section}"


class Operator:
    def __init__(self, cli, host, folder):
        self._cli, self._host, self._nova_conf = cli, host, folder / "nova.conf"
        self.agent = Agent(folder / "agent", "hv", host.root, None, None)
        self.agent.configure(nova={"config_files": self._nova_conf})
        self.domains = []

    def run(self, *arguments):
        self.agent.set_guests(*guests.node_devices(self._host), *self.domains)
        return self._cli("--config-file", self.agent.config, *arguments)

    def doctor(self, nova_conf=None, version=None):
        """The codes of the errors and warnings. `text` has all that was said, notes included."""
        if nova_conf is not None:
            self._nova_conf.write_text(nova_conf)
        self.agent.configure(nova={"version": version})
        found = json.loads(self.run("doctor", "--format", "json").out)["findings"]
        self.text = " ".join(f"{each['message']} {each['remedy']}" for each in found)
        return [each["code"] for each in found if each["severity"] != "info"]

    def failed_checks(self):
        checks = json.loads(self.run("onboard", "--format", "json").out)["checks"]
        return [each["name"] for each in checks if each["result"] == "fail"]


@pytest.fixture
def operator(cli, host, tmp_path):
    return Operator(cli, host, tmp_path)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("[devices]\nmdev_enabled_types = nvidia-232", "Write enabled_mdev_types."),
        ("[devices]\nenabled-mdev-types = nvidia-232", "Write enabled_mdev_types."),
        ("[DEFAULT]\nenabled_mdev_types = nvidia-232", "Move it to [devices]."),
        ("[device]\nenabled_vgpu_types = nvidia-232", "Move it to [devices]."),
        ("[pci]\ndevice_specs = {}", "Write device_spec."),
        ("[pci]\npci_passthrough_whitelist = {}", "Write device_spec."),
        ("[pci]\npci_in_placement = true", "Move it to [filter_scheduler]."),
        (mdevs("nvidia-232") + f"[mdev_nvidia-232]\ndevice_address = {CARD}", "device_addresses."),
        (
            mdevs("nvidia-232") + f"[mdev_nvidia_232]\ndevice_addresses = {CARD}",
            "[mdev_nvidia-232]",
        ),
    ],
)
def test_an_option_that_nova_does_not_read(operator, host, text, hint):
    hosts.add_t4(host, CARD)
    assert (operator.doctor(text), hint in operator.text) == (["NOVA_OPTION_MISSPELT"], True)


def test_unknown_keys_are_named_and_only_a_misspelling_fails_onboarding(operator, host):
    hosts.add_t4(host, CARD)
    others = (
        "[filter_scheduler]\nmax_instances_per_host = 9\n[mdev_nvidia-230]\nmax_instances = 4\n"
    )
    assert operator.doctor(mdevs("nvidia-232") + "shiny = 1\n" + others) == ["NOVA_OPTION_IGNORED"]
    assert ("shiny" in operator.text, operator.failed_checks()) == (True, [])
    operator.doctor("[devices]\nmdev_enabled_types = nvidia-232")
    assert operator.failed_checks() == ["nova_conf"]


def test_usb_functions_that_no_alias_asks_for(operator, host):
    host.add(CARD, "10de:1e04", "030000", driver="vfio-pci", group=70)
    host.add("0000:41:00.2", "10de:1ad6", "0c0330", driver="xhci_hcd", group=70)
    gpu, usb = ({"vendor_id": "10de", "product_id": each} for each in ("1e04", "1ad6"))
    assert operator.doctor(pci({"vendor_id": "10de"}, aliases=[gpu])) == ["IOMMU_GROUP_NOT_VIABLE"]
    assert operator.failed_checks() == ["vfio_group"]
    assert operator.doctor(pci({"vendor_id": "10de"}, aliases=[gpu, usb | {"name": "usb"}])) == []


@pytest.mark.parametrize(
    ("managed", "driver", "version", "codes"),
    [
        ("no", "nvidia", None, []),
        ("yes", "nvidia", None, ["DEVICE_ON_WRONG_DRIVER"]),
        ("no", "nvidia", "2024.2", ["DEVICE_ON_WRONG_DRIVER", "NOVA_OPTION_IGNORED"]),
        ("no", "vfio-pci", None, ["DEVICE_ON_WRONG_DRIVER"]),
    ],
)
def test_a_vendor_vfio_function_must_stay_on_nvidia(
    operator, host, managed, driver, version, codes
):
    host.add(CARD, "10de:26b9", driver="nvidia")
    (vf,) = host.add_vfs(CARD, 1)
    if driver == "nvidia":
        host.add_vendor_vfio(vf, {}, current=1150)
    host.bind(vf, driver)
    assert operator.doctor(pci({"address": vf, "managed": managed}), version) == codes
    assert operator.failed_checks() == ["vfio_group"] * bool(codes)


@pytest.mark.parametrize(
    ("ids", "driver", "codes"),
    [
        ("10de:2342", "vfio-pci", ["DEVICE_ON_WRONG_DRIVER"]),
        ("10de:2342", "nvgrace_gpu_vfio_pci", []),
        ("10de:20f1", "pci-stub", ["UNMANAGED_DEVICE_NOT_BOUND"]),
    ],
)
def test_a_whole_card_on_the_wrong_driver(operator, host, ids, driver, codes):
    host.add(CARD, ids, driver=driver, group=70)
    host.write(host.root / "dev/vfio", **{"70": ""})
    assert operator.doctor(pci({"address": CARD, "managed": "no"})) == codes


@pytest.mark.parametrize(
    ("regions", "inside_card", "is_kept"),
    [
        ("0x00000000791f4000 0x00000000791f7fff direct", "vfio-pci", True),
        ("0x00000000791f4000 0x00000000791f7fff direct-relaxable", "vfio-pci", False),
        ("", "BOOTFB", True),
        ("", "simple-framebuffer.0", True),
    ],
)
def test_the_platform_keeps_part_of_the_card(
    cli, operator, host, tmp_path, regions, inside_card, is_kept
):
    host.add(CARD, "10de:20f1", driver="vfio-pci", group=70)
    msi = "0x00000000fee00000 0x00000000feefffff msi"
    host.write(host.root / "sys/kernel/iommu_groups/70", reserved_regions=f"{regions}\n{msi}")
    tree = ("PCI Bus 0000:41", f"  {CARD}", f"    {inside_card}", "0000:01:00.0", "  efifb")
    lines = (each.replace(each.lstrip(), f"00000000-00000000 : {each.lstrip()}") for each in tree)
    host.write(host.root / "proc", iomem="\n".join(lines))
    assert operator.doctor(pci({"address": CARD})) == ["PLATFORM_KEEPS_DEVICE"] * is_kept
    assert operator.failed_checks() == ["vfio_group"] * is_kept
    cli("capture", tmp_path / "host.tar.gz", "--sysroot", host.root)
    replay = operator.run("doctor", "--sysroot", tmp_path / "host.tar.gz")
    assert ("PLATFORM_KEEPS_DEVICE" in replay.out) == is_kept
    assert operator.doctor("") == []


def test_a_host_process_has_the_offered_card_open(operator, host):
    hosts.add_t4(host, CARD)
    host.write(host.root / f"proc/driver/nvidia/gpus/{CARD}", information="Device Minor: \t 0")
    host.write(host.root / "proc/812", comm="nvidia-persiste")
    host.write(host.root / "proc/812/fd")
    (host.root / "proc/812/fd/3").symlink_to("/dev/nvidia0")
    assert operator.doctor(pci({"address": CARD})) == ["DEVICE_OPEN_ON_HOST"]
    assert ("nvidia-persiste (pid 812)" in operator.text, operator.failed_checks()) == (
        True,
        ["vfio_group"],
    )
    assert operator.doctor(mdevs("nvidia-232")) == []


def test_an_mdev_that_should_have_started(operator, host):
    hosts.add_t4(host, CARD)

    def define(start):
        text = json.dumps({"mdev_type": "nvidia-232", "start": start, "attrs": []})
        host.write(host.root / "etc/mdevctl.d" / CARD, **{UUID: text})
        return operator.doctor(mdevs("nvidia-232"))

    assert (define("manual"), define("auto")) == ([], ["MDEV_NOT_RUNNING"])
    operator.domains = [guests.domain("tenant", UUID, running=False)]
    assert define("manual") == define("auto") == ["GUEST_MDEV_MISSING"]
    host.add_mdev(CARD, "nvidia-232", UUID)
    assert define("auto") == []


def test_a_repeated_alias_is_a_warning_if_the_controllers_may_refuse_it(operator, host):
    hosts.add_a100(host, CARD)
    both = [
        {"vendor_id": "10de", "product_id": p, "device_type": "type-PCI"} for p in ("20f1", "20b5")
    ]
    text = pci({"address": CARD}, aliases=both)
    assert operator.doctor(text) == ["ALIAS_REPEATED"]
    assert operator.doctor(text + "[filter_scheduler]\npci_in_placement = false") == []


def test_mig_instances_that_a_reboot_has_lost(operator, host):
    hosts.add_a100_on_mig(host, CARD, {})
    host.write(host.root / "etc/mdevctl.d/0000:41:00.4", **{UUID: '{"start": "auto"}'})
    assert operator.doctor(mdevs("nvidia-474", "0000:41:00.4")) == ["MDEV_TYPE_UNAVAILABLE"]
    assert ("-cgi 1g.5gb" in operator.text, "nova.conf offers" in operator.text) == (True, False)
    assert operator.failed_checks() == ["mdev_types"]


def test_offered_vfs_that_carry_no_type_fail_onboarding(operator, host):
    vfs = hosts.add_l40s(host, CARD)
    text = pci(*({"address": vf, "managed": "no"} for vf in vfs))
    assert (operator.doctor(text), operator.failed_checks()) == (
        ["VF_WITHOUT_VGPU_TYPE"],
        ["mdev_types"],
    )


@pytest.mark.parametrize(
    ("version", "codes"),
    [
        *((each, []) for each in ("2024.1", "2024.2")),
        *((each, ["NOVA_RELEASE_MATTERS"]) for each in (None, "2025.1")),
        ("2025.2", ["ALIAS_INVALID"]),
    ],
)
def test_an_alias_by_class_alone_follows_the_release(operator, host, version, codes):
    hosts.add_a100(host, CARD)
    text = pci({"address": CARD, "resource_class": "a100"}, aliases=[{"resource_class": "a100"}])
    assert operator.doctor(text, version) == codes


def test_intels_vfs_share_their_cards_id(operator, host):
    host.add(CARD, "8086:56c0", "038000", driver="i915")
    host.add_vfs(CARD, 2)
    ids = {"vendor_id": "8086", "product_id": "56c0"}
    text = pci(ids, report=False, aliases=[ids | {"device_type": "type-VF"}])
    assert (operator.doctor(text), operator.failed_checks()) == (
        ["PASSTHROUGH_NOT_IN_PLACEMENT"],
        [],
    )
    assert "List the VFs' own addresses" in operator.text


def test_cyborg_has_given_a_guest_its_card(operator, placement, host, name):
    hosts.add_a100(host, CARD)
    hosts.add_a100(host, "0000:42:00.0")
    operator.domains = [guests.domain("tenant", CARD)]
    assert operator.doctor("") == ["GUEST_DEVICE_UNMATCHED"]
    assert "If Cyborg did, add none" in operator.text

    placement.create(name, VCPU=8)
    placement.create(f"{name}_{CARD}", name, ["OWNER_CYBORG"], PGPU=1)
    placement.allocate(f"{name}_{CARD}", guests.guest_id("tenant"), PGPU=1)
    operator.agent.configure(
        placement=placement.credentials | {"enabled": True, "root_provider": name}
    )
    assert operator.doctor(pci(aliases=[])) == []
    assert (CARD in operator.text, operator.failed_checks()) == (False, [])
    made = operator.run("generate", "nova-conf", "--passthrough", "all")
    assert (f'"address": "{CARD}"' in made.out, "is Cyborg's" in made.err) == (False, True)
    assert "GPU_HAS_TWO_OWNERS" in operator.doctor(pci({"address": CARD}))


def test_a_devname_must_go_before_report_in_placement(operator, host):
    hosts.add_a100(host, CARD)
    operator.doctor(pci({"address": CARD}, {"devname": "eth2"}, report=False))
    assert operator.text.index("Replace each devname") < operator.text.index("Only then set")
    assert (
        "Replace each devname" in operator.run("generate", "nova-conf", "--passthrough", "all").err
    )


@pytest.mark.parametrize("addresses", [(), (CARD,)])
def test_a_t4_without_the_vgpu_manager_is_not_told_to_enable_vfs(operator, host, addresses):
    host.add(CARD, "10de:1eb8", driver="nvidia", sriov_totalvfs=16, sriov_numvfs=0)
    host.write(host.root / "etc/mdevctl.d" / CARD, **{UUID: '{"start": "auto"}'})
    assert operator.doctor(mdevs("nvidia-232", *addresses)) == ["MDEV_TYPE_UNSUPPORTED"]
    for said in (
        *(operator.text, operator.run("onboard").out),
        operator.run("generate", "nova-conf", "--vgpu", f"{CARD}=T4-4Q").err,
        operator.run("generate", "nova-conf", "--vgpu", "all=T4-4Q").err,
    ):
        assert ("vgpu manager" in said.lower(), "VFs" in said) == (True, False)


def test_generate_says_which_step_is_missing(operator, host):
    hosts.add_a100_on_mig(host, CARD, {"nvidia-475": 2})
    made = operator.run("generate", "nova-conf", "--vgpu", "all=A100-1-5C")
    assert ("offers nothing" in made.err, "-cgi 1g.5gb" in made.err) == (True, True)
    assert (
        operator.doctor(operator.run("generate", "nova-conf", "--vgpu", "all=A100-2-10C").out) == []
    )

    hosts.add_t4(host, "0000:42:00.0")
    operator.domains = [guests.domain("tenant", host.add_mdev("0000:42:00.0", "nvidia-232"))]
    assert (
        "vGPUs of tenant. Move" in operator.run("generate", "nova-conf", "--passthrough", "all").err
    )


@pytest.mark.parametrize("kind", ["whole", "vgpu"])
def test_a_card_that_has_vanished_under_a_guest_is_one_error(operator, placement, host, name, kind):
    placement.create(name, VCPU=8)
    if kind == "whole":
        hosts.add_a100(host, CARD)
        placement.create(f"{name}_{CARD}", name, CUSTOM_PCI_10DE_20F1=1)
        held = CARD
        text = pci({"address": CARD}, aliases=[{"vendor_id": "10de", "product_id": "20f1"}])
    else:
        hosts.add_t4(host, CARD)
        placement.create(f"{name}_pci_0000_41_00_0", name, VGPU=4)
        held, text = host.add_mdev(CARD, "nvidia-232"), mdevs("nvidia-232", CARD)
        host.write(host.root / "etc/mdevctl.d" / CARD, **{held: '{"start": "auto"}'})
    operator.domains = [guests.domain("tenant", held)]
    settings = placement.credentials | {"enabled": True, "root_provider": name}
    operator.agent.configure(placement=settings, health={"grace": 0})
    operator.doctor(text)
    operator.run("sync")
    host.remove(CARD)
    assert operator.doctor() == ["GPU_UNHEALTHY"]
    assert ("tenant" in operator.text, "forget" in operator.text) == (True, False)


def test_output_replaces_a_file_only_on_success(operator, host, tmp_path):
    hosts.add_t4(host, CARD)
    (folder := tmp_path / "nova.conf.d").mkdir()
    (folder / "real").write_text("live")
    (folder / "real").chmod(0o640)
    (target := folder / "gpu.conf").symlink_to("real")

    def generate(kind, path=target):
        return operator.run("generate", "nova-conf", "--vgpu", f"all={kind}", "--output", path)

    assert (generate("T4-9Q").status, target.read_text()) == (2, "live")
    assert (generate("T4-4Q").out, "nvidia-232" in target.read_text()) == ("", True)
    assert (target.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)
    assert [generate("T4-4Q", path).status for path in (folder, folder / "no/such")] == [2, 2]
    assert sorted(each.name for each in folder.iterdir()) == ["gpu.conf", "real"]
    operator.run("generate", "hook", "--output", folder / "hook")
    assert (folder / "hook").stat().st_mode & 0o777 == 0o755


@pytest.mark.parametrize(
    "line",
    [
        "vfio_iommu_type1_attach_group: No interrupt remapping support.  Use the module param",
        f"vfio-pci {CARD}: MSI interrupts are not secure, they cannot be isolated by the platform.",
    ],
)
def test_no_interrupt_remapping(operator, host, line):
    hosts.add_a100(host, CARD)
    assert operator.doctor(pci({"address": CARD})) == []
    faults.log(host, line)
    assert operator.doctor() == ["INTERRUPT_REMAPPING_MISSING"]
    host.write(host.root / "sys/module/vfio_iommu_type1/parameters", allow_unsafe_interrupts="Y")
    assert operator.doctor() == []


@pytest.mark.parametrize(
    "words",
    [
        "not enough MMIO resources for SR-IOV",
        "can't enable 16 VFs (bus 42 out of range of [bus 41])",
    ],
)
def test_vfs_for_which_the_kernel_has_no_room(operator, host, words):
    host.add(CARD, "10de:25b6", driver="nvidia", sriov_totalvfs=16, sriov_numvfs=0)
    assert operator.doctor(mdevs("nvidia-746", "0000:41:00.4")) == ["VFS_DISABLED"]
    assert "sriov-manage" in operator.text
    faults.log(host, f"nvidia {CARD}: {words}")
    assert operator.doctor() == ["VFS_DISABLED"]
    assert ("pci=realloc" in operator.text, "sriov-manage" in operator.text) == (True, False)


@pytest.mark.parametrize(
    ("product", "parents", "has_manager", "said"),
    [
        ("2231", [], True, "displaymodeselector"),
        ("2231", [CARD], True, "displaymodeselector"),
        ("26b1", ["0000:41:00.4", "0000:41:00.5"], True, "displaymodeselector"),
        ("2204", [], True, "although the vGPU manager is loaded"),
        ("1eb8", [], False, "the vGPU manager is not loaded"),
    ],
)
def test_why_a_card_on_nvidia_has_no_types(operator, host, product, parents, has_manager, said):
    host.add(CARD, f"10de:{product}", "030000", driver="nvidia")
    if has_manager:
        (host.root / "sys/module/nvidia_vgpu_vfio").mkdir(parents=True)
    assert operator.doctor(mdevs("nvidia-660", *parents)) == ["MDEV_TYPE_UNSUPPORTED"]
    assert said in operator.text


def test_the_remedy_for_a_missing_iommu_fits_arm_too(operator, host):
    host.add(CARD, "10de:20f1", group=False)
    assert operator.doctor(pci({"address": CARD})) == ["IOMMU_GROUP_MISSING"]
    assert "SMMU" in operator.text


def test_post_copy_is_a_finding_only_where_a_device_could_move_live(operator, host):
    option = "[libvirt]\nlive_migration_permit_post_copy = true\n"
    hosts.add_t4(host, CARD)
    assert operator.doctor(mdevs("nvidia-232") + option) == ["POST_COPY_PERMITTED"]
    assert operator.doctor(mdevs("nvidia-232") + option.replace("true", "false")) == []
    assert "POST_COPY_PERMITTED" not in operator.doctor(pci({"address": CARD}) + option)
