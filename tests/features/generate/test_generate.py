import json
import shlex
import subprocess

import pytest
import yaml

from lab import hosts
from lab.inifile import write_ini
from lab.sysfs import Profile
from node_agent.host.nova.source import NovaSource

A2, A100, GPU = "0000:17:00.0", "0000:b1:00.0", "0000:41:00.0"


@pytest.fixture
def generate(cli, mixed, tmp_path):
    def run(what, *arguments, sysroot=mixed.root, **sections):
        config = write_ini(tmp_path / "agent.conf", {"DEFAULT": {"host": "hv1"}, **sections})
        return cli("--config-file", config, "generate", what, "--sysroot", sysroot, *arguments)

    return run


@pytest.fixture
def nova(generate, cli, mixed, tmp_path):
    """The generated file as Nova would read it, and what doctor says of it."""

    def run(*arguments, sysroot=mixed.root, problems=(), **sections):
        done = generate("nova-conf", *arguments, sysroot=sysroot, **sections)
        assert done.status == 0, done.err
        (tmp_path / "nova.conf").write_text(done.out)
        config = write_ini(
            tmp_path / "doctor.conf", {"nova": {"config_files": tmp_path / "nova.conf"}}
        )
        audit = cli("--config-file", config, "doctor", "--sysroot", sysroot, "--format", "json")
        found = {f["code"] for f in json.loads(audit.out)["findings"] if f["severity"] != "info"}
        assert found == set(problems)
        return NovaSource().read([str(tmp_path / "nova.conf")]).config

    return run


def properties(generate, *arguments):
    done = generate("flavors", "--format", "json", *arguments)
    return {each["name"]: each["properties"] for each in json.loads(done.out)["flavors"]}


@pytest.mark.parametrize("kind", ["nvidia-746", "NVIDIA A2-4Q", "a2-4q"])
def test_each_sriov_card_gets_as_many_vfs_as_it_can_carry(nova, mixed, kind):
    vfs = hosts.add_a2(mixed, GPU)
    mixed.add_mdev(vfs[9], "nvidia-746")
    (section,) = nova("--vgpu", f"all={kind}").mdev_sections
    assert (section.type, section.max_instances) == ("nvidia-746", 8)
    assert section.addresses[4:] == (*vfs[:3], vfs[9])


def test_the_recorded_cards(shared, nova):
    a2, l40s = (shared / f"hosts/{name}.tar.gz" for name in ("dl360-a2-vgpu", "l40s-vendor-vfio"))
    config = nova("--vgpu", "08:00.0=A2-4Q", sysroot=a2, problems=["MDEV_TYPE_UNCONFIGURED"])
    assert config.mdev_sections[0].max_instances == 4
    (spec,) = nova("--vgpu", "all=1155", sysroot=l40s, problems=["VF_WITHOUT_VGPU_TYPE"]).specs
    assert spec.managed is False


def test_a_card_without_vfs_is_its_own_parent(nova, mixed):
    hosts.add_t4(mixed, GPU)
    (section,) = nova("--vgpu", f"{GPU}=T4-1Q", problems=["MDEV_TYPE_UNCONFIGURED"]).mdev_sections
    assert (section.addresses, section.max_instances) == ((GPU,), None)


def test_two_types_on_one_model_get_a_class_each(nova, generate, mixed):
    hosts.add_a2(mixed, GPU)
    choice = ("--vgpu", f"{A2}=A2-4Q", "--vgpu", f"{GPU}=A2-8Q")
    classes = [section.resource_class for section in nova(*choice).mdev_sections]
    assert classes == ["CUSTOM_VGPU_NVIDIA_746", "CUSTOM_VGPU_NVIDIA_747"]
    assert f"resources1:{classes[1]}" in properties(generate, *choice)["gpu.small.a2-8q"]


def test_an_sriov_card_passed_whole_is_type_pf_and_leaves_its_vfs_out(nova, generate):
    assert "sriov-manage -d" in generate("nova-conf", "--passthrough", A2).err
    config = nova(
        "--passthrough", A2, problems=["PASSTHROUGH_PF_HAS_VFS", "MDEV_TYPE_UNCONFIGURED"]
    )
    assert config.aliases[0].device_type == "type-PF"


@pytest.mark.parametrize(("ids", "vf_product"), [("1002:74a1", "74b5"), ("8086:56c0", "56c0")])
def test_intels_and_amds_vfs_are_passed_through(nova, mixed, ids, vf_product):
    mixed.add(GPU, ids, "038000")
    mixed.add_vfs(GPU, 3, product=vf_product)
    config = nova("--passthrough", GPU, "--vgpu", f"{A2}=A2-4Q")
    assert [spec.product for spec in config.specs] == [vf_product] * 3
    assert (config.aliases[0].device_type, config.aliases[0].product) == ("type-VF", vf_product)


def test_vendor_vfio_offers_only_the_vfs_that_carry_the_type_even_on_a_full_card(nova, mixed):
    for vf, current in zip(hosts.add_l40s(mixed, GPU, 3), (1150, 1155, 1150), strict=True):
        mixed.add_vendor_vfio(vf, hosts.L40S_TYPES, current)
    specs = nova("--vgpu", f"{GPU}=1150", "--vgpu", f"{A2}=A2-4Q").specs
    assert [(str(spec.address.fields[3].bit_length() - 1), spec.managed) for spec in specs] == [
        ("4", False),
        ("6", False),
    ]


def test_live_migration_is_tagged_in_spec_and_alias_only_when_it_is_safe(nova, mixed):
    mixed.add(GPU, "8086:e211", "030000", driver="xe")
    mixed.bind(mixed.add_vfs(GPU, 1)[0], "xe-vfio-pci")
    choice = ("--passthrough", GPU, "--vgpu", f"{A2}=A2-4Q")
    unknown, forced = nova(*choice), nova(*choice, "--live-migration")
    assert (unknown.specs[0].live_migratable, unknown.specs[0].managed) == (None, False)
    assert (forced.specs[0].live_migratable, forced.aliases[0].live_migratable) == (True, True)


@pytest.mark.parametrize(
    ("flags", "version", "present"),
    [((), None, True), ((), "2023.2", False), (("--no-live-migration",), "2025.1", False)],
)
def test_vgpu_migration_settings(generate, flags, version, present):
    text = generate("nova-conf", "--vgpu", "all=A2-4Q", *flags, nova={"version": version}).out
    assert ("live_migration_downtime = 500000" in text) == present
    assert ("max_instances" in text) == (version != "2023.2")


def test_a_vgpu_flavor_asks_for_its_own_type_whatever_the_host_and_the_options(generate, mixed):
    choice = ("--vgpu", "all=A2-4Q", "--passthrough", "all")
    flavors = properties(generate, *choice)
    assert [name.split(".")[1] for name in flavors] == ["small", "dedicated", "multi"]
    expected = {
        "resources1:CUSTOM_VGPU_NVIDIA_746": "1",
        "trait:CUSTOM_VGPU_CAPABLE": "required",
        "trait:CUSTOM_NVIDIA_A2": "required",
        "trait1:CUSTOM_NVIDIA_A2": "required",
        "trait1:CUSTOM_GPU_UNHEALTHY": "forbidden",
        "trait1:COMPUTE_MANAGED_PCI_DEVICE": "forbidden",
    }
    assert flavors["gpu.small.a2-4q"] == expected

    for address in (A100, "0000:ca:00.0"):
        mixed.remove(address)
    for flags in ((), ("--mixed-fleet",), ("--live-migration",)):
        assert properties(generate, *choice, *flags) == {"gpu.small.a2-4q": expected}
    larger = properties(generate, "--vgpu", "all=A2-8Q")["gpu.small.a2-8q"]
    assert "resources1:CUSTOM_VGPU_NVIDIA_747" in larger


def test_names_stay_text_in_the_shell_and_traits_come_first(generate, mixed, tmp_path):
    mixed.add(GPU, "10de:7777", driver="nvidia")
    mixed.add_mdev_types(GPU, [Profile("odd-1", "a'b $(touch made)\ntouch made `x` \\", 1024, 4)])
    script = generate("flavors", "--vgpu", f"{GPU}=odd-1").out
    recorder = 'openstack() { [ "$2" = show ] || echo "$@"; }\n'
    done = subprocess.run(
        ["sh", "-e"], input=recorder + script, cwd=tmp_path, capture_output=True, text=True
    )
    calls = [shlex.split(line) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (0, "")
    assert not (tmp_path / "made").exists()
    kinds = [call[2] if call[0].startswith("--") else call[1] for call in calls]
    assert kinds == ["trait"] * 3 + ["resource", "create", "set"]


def test_provider_config_names_novas_providers(generate):
    done = generate("provider-config", "--vgpu", f"{A2}=A2-8Q", "--passthrough", A100)
    assert [each["identification"] for each in yaml.safe_load(done.out)["providers"]] == [
        {"uuid": "$COMPUTE_NODE"},
        {"name": "hv1_pci_0000_17_00_4"},
        {"name": "hv1_pci_0000_17_00_5"},
        {"name": "hv1_0000:B1:00.0"},
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), "No GPU is chosen"),
        (("--passthrough", GPU), "This host has 0000:17:00.0 (A2)"),
        (("--passthrough", "0000:17:00.4"), f"Name its card, {A2}"),
        (("--passthrough", "; reboot"), "neither a PCI address"),
        (("--vgpu", A2), "names no type"),
        (("--vgpu", f"{A2}=nvidia-558"), "nvidia-746 (NVIDIA A2-4Q)"),
        (("--vgpu", "all=nvidia-558"), "No GPU has the type"),
        (("--vgpu", f"{A2}=A2-4Q", "--passthrough", A2), "named twice"),
    ],
)
def test_a_wrong_choice_is_explained(generate, arguments, expected):
    done = generate("nova-conf", *arguments)
    assert (done.status, done.out) == (2, "")
    assert expected in done.err


def test_what_cannot_work_is_refused(generate, mixed, tmp_path):
    def refusal(*arguments, **sections):
        done = generate("flavors", *arguments, **sections)
        assert (done.status, done.out) == (1, "")
        return done.err

    hosts.add_l40s(mixed, GPU)
    on_ch = {"uri": f"ch+unix:///system?socket={tmp_path}/absent"}
    assert "Cloud Hypervisor" in refusal("--vgpu", f"{A2}=A2-4Q", libvirt=on_ch)
    assert "Cloud Hypervisor" in refusal("--vgpu", f"{GPU}=1150", libvirt=on_ch)
    assert "2025.1" in refusal("--vgpu", f"{GPU}=1150", nova={"version": "2024.2"})
    mixed.remove_vfs(A2)
    assert "sriov-manage -e" in refusal("--vgpu", f"{A2}=A2-4Q")
