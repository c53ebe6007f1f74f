"""From built hosts and their guests to `preflight` and `fleet`."""

import json
import shutil

import pytest

from lab import faults, fleets, guests, hosts
from lab.agent import in_process
from lab.inifile import write_ini
from lab.sysfs import Sysfs
from node_agent.documents import to_json
from node_agent.features.fleet.status import describe_mobility

A2, ONE, TWO, OTHER = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0", "0000:41:00.0"
LIVE = '[pci]\ndevice_spec = {"product_id": "20f1", "live_migratable": "yes"}\n'
ALIAS = (
    'alias = {"name": "a", "vendor_id": "10de", "product_id": "20f1", "live_migratable": "yes"}\n'
)


@pytest.fixture
def configured(tmp_path):
    def write(host, *domains, nova=None):
        uri = guests.driver_uri(tmp_path / "node.xml", domains)
        settings = {
            "DEFAULT": {"host": "src", "state_path": tmp_path / "state"},
            "discovery": {"sysroot": host.root},
            "libvirt": {"uri": uri},
            "health": {"grace": 0},
            "nova": {"version": "2025.1", "config_files": nova and tmp_path / "nova.conf"},
        }
        (tmp_path / "nova.conf").write_text(nova or "")
        write_ini(tmp_path / "agent.conf", settings)
        return tmp_path / "agent.conf"

    return write


@pytest.fixture
def published(configured):
    """As if its libvirt were a current one."""

    def publish(name, host, *domains, nova=None):
        agent = in_process(configured(host, *domains, nova=nova))
        document = fleets.hypervisor(name)
        document["status"]["gpu"]["mobility"] = to_json(
            describe_mobility(agent.settings, agent.snapshot())
        )
        return document

    return publish


@pytest.fixture
def ask(cli, tmp_path):
    def run(*documents, command=("preflight", "--host", "src")):
        (tmp_path / "fleet.json").write_text(json.dumps({"kind": "List", "items": documents}))
        done = cli(*command, "--fleet", tmp_path / "fleet.json", "--format", "json")
        result = json.loads(done.out)
        assert done.status == int(not result.get("evictable", True))
        return result

    return run


def by_name(result):
    return {each["name"]: (each["strategy"], each["destination"]) for each in result["instances"]}


def test_each_kind_of_guest(mixed, published, ask, tmp_path):
    spare = hosts.mixed_server(tmp_path / "spare")
    mixed.add("0000:b1:00.1", "10de:1aef", "040300", driver="vfio-pci")
    port = "<interface type='hostdev'><source><address type='pci' bus='2'/></source></interface>"
    source = published(
        "src",
        mixed,
        guests.domain("vgpu", hosts.MDEV),
        guests.domain("whole", ONE, "0000:b1:00.1"),
        guests.domain("off", TWO, running=False),
        guests.domain("plain").replace("<devices>", f"<devices>{port}"),
        guests.domain("disk", "0000:03:00.0"),
    )
    result = ask(source, published("dst", spare))
    strategies = {"vgpu": "live", "whole": "cold", "off": "cold", "plain": "live", "disk": "cold"}
    assert by_name(result) == {name: (each, "dst") for name, each in strategies.items()}
    assert "a stop and start for 2" in result["message"]
    result = ask(source, published("dst", spare, guests.domain("theirs", ONE, running=False)))
    assert [each["short"] for each in result["shortfalls"]] == [1]


@pytest.mark.parametrize(
    ("driver", "here", "there", "obstacle"),
    [
        ("nvgrace_gpu_vfio_pci", LIVE + ALIAS, LIVE, None),
        ("vfio-pci", LIVE + ALIAS, LIVE, "no VFIO variant driver"),
        ("nvgrace_gpu_vfio_pci", LIVE, LIVE, "no alias"),
        ("nvgrace_gpu_vfio_pci", None, LIVE, "no device_spec"),
        ("nvgrace_gpu_vfio_pci", LIVE + ALIAS, None, "dst are not marked"),
    ],
)
def test_what_a_live_passthrough_needs(mixed, published, ask, driver, here, there, obstacle):
    mixed.bind(ONE, driver)
    source = published("src", mixed, guests.domain("g", ONE), nova=here)
    (move,) = ask(source, published("dst", mixed, nova=there))["instances"]
    assert (move["strategy"], move["destination"]) == ("cold" if obstacle else "live", "dst")
    assert (obstacle or "versions") in move["reasons"][1]


def test_a_vf_needs_a_free_one_of_its_vgpu_type(host, published, ask):
    vfs = hosts.add_l40s(host, OTHER, vfs=3)
    for vf, kind in zip(vfs, (1155, 1150), strict=False):
        host.add_vendor_vfio(vf, hosts.L40S_TYPES, current=kind)
    nova, holder = (
        '[pci]\ndevice_spec = {"address": "41:00.*", "managed": "no"}\n',
        guests.domain("g", vfs[0]),
    )
    nova = nova.replace('"41:00.*"', '{"bus": "41", "function": "[4-7]"}')
    source = published("src", host, holder, nova=nova)
    assert ask(source, published("dst", host, nova=nova))["evictable"]
    assert (
        "type 1155: 1 needed and 0"
        in ask(source, published("dst", host, holder, nova=nova))["message"]
    )


def test_a_card_with_two_types_configured_takes_one(host, published, ask, tmp_path):
    here = hosts.empty_server(tmp_path / "here")
    held = [
        here.add_mdev(hosts.add_a2(here, card)[0], kind)
        for card, kind in ((A2, "nvidia-745"), (OTHER, "nvidia-746"))
    ]
    source = published("src", here, *(guests.domain(each, each) for each in held))
    vfs = hosts.add_a2(host, A2, vfs=4)
    nova = "[devices]\nenabled_mdev_types = nvidia-745,nvidia-746\n"
    nova += f"[mdev_nvidia-745]\ndevice_addresses = {vfs[0]},{vfs[1]}\n"
    one, another = (published(name, host, nova=nova) for name in ("one", "another"))
    assert not ask(source, one)["evictable"]
    assert {at for _, at in by_name(ask(source, one, another)).values()} == {"one", "another"}
    types = ask(one, command=["fleet"])["models"][0]["vgpuTypes"]
    assert {each["type"]: each["free"] for each in types} == {"nvidia-745": 2, "nvidia-746": 2}


def test_a_guest_with_an_unknown_mdev_has_nowhere_to_go(mixed, published, ask):
    lost = guests.domain("lost", guests.guest_id("lost"), running=False)
    result = ask(published("src", mixed, lost, guests.domain("plain")), published("dst", mixed))
    assert by_name(result) == {"lost": ("cold", None), "plain": ("live", "dst")}


def test_fleet_counts_by_model_and_host(mixed, published, ask, cli, tmp_path):
    busy = published("busy", mixed, guests.domain("g", hosts.MDEV, ONE))
    fenced = published("fenced", mixed)
    fenced["status"]["gpu"]["mobility"]["cards"][0]["fenced"] = True
    result = ask(busy, fenced, {"metadata": {"name": "silent"}}, command=["fleet"])
    a100, a2 = result["models"]
    assert [a100["gpus"][each] for each in ("total", "free", "used", "fenced")] == [4, 3, 1, 0]
    (vgpus,) = a2["vgpuTypes"]
    assert (a2["gpus"]["fenced"], vgpus["free"], vgpus["used"], vgpus["fenced"]) == (1, 3, 1, 4)
    assert (len(result["hosts"]), result["unknownHosts"]) == (4, ["silent"])
    assert "NVIDIA A100 40GB  4" in cli("fleet", "--fleet", tmp_path / "fleet.json").out


def test_this_host_is_read_afresh_and_unknown_guests_are_not_none(cli, mixed, configured, tmp_path):
    (tmp_path / "fleet.json").write_text("[]")
    command = ("preflight", "--fleet", tmp_path / "fleet.json")
    assert cli("--config-file", configured(mixed), *command).status == 0
    done = cli("--config-file", configured(mixed, guests.domain("g")), *command)
    assert (done.status, "No other host" in done.out) == (1, True)
    (tmp_path / "node.xml").unlink()
    assert cli("--config-file", tmp_path / "agent.conf", *command).status == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "shape", [lambda h: {"items": [h], "kind": "List"}, lambda h: [h], lambda h: h]
)
def test_a_fleet_file_as_people_save_it(cli, tmp_path, encoding, shape):
    text = json.dumps(shape(fleets.hypervisor("h", [fleets.whole_card()])), indent=2)
    (tmp_path / "fleet.json").write_text(f"\n{text}\n", encoding, newline="\r\n")
    done = cli("fleet", "--fleet", tmp_path / "fleet.json", "--format", "json")
    assert json.loads(done.out)["models"][0]["gpus"]["free"] == 1


@pytest.mark.parametrize(
    "text",
    [
        "",
        "items: []",
        '{"items": [',
        '{"items": [1]}',
        "{}",
        "[] []",
        "[" * 99999,
        '[{"kind": "Node", "metadata": {"name": "n"}}]',
    ],
    ids=range(8),
)
def test_a_wrong_fleet_file_is_named(cli, tmp_path, text):
    (tmp_path / "fleet.json").write_text(text)
    done = cli("preflight", "--host", "h", "--fleet", tmp_path / "fleet.json")
    assert (done.status, "fleet.json is not a list of Hypervisors" in done.err) == (2, True)


@pytest.mark.parametrize("death", [faults.fall_off_bus, Sysfs.remove])
def test_a_guest_on_a_dead_card_moves_cold_to_one_like_it(
    mixed, published, ask, cli, tmp_path, death
):
    spare, holder = published("dst", mixed), guests.domain("g", hosts.MDEV)
    published("src", mixed, holder)
    with (tmp_path / "agent.conf").open("a") as file:
        file.write("[placement]\nenabled = no\n[kubernetes]\nenabled = no\n")
    assert cli("--config-file", tmp_path / "agent.conf", "sync").status == 0
    death(mixed, A2)
    assert by_name(ask(published("src", mixed, holder), spare)) == {"g": ("cold", "dst")}


def test_post_copy_on_the_source_keeps_only_a_guest_with_a_device_from_moving_live(
    mixed, published, ask
):
    plain = "[devices]\nenabled_mdev_types = nvidia-746\n"
    post_copy = f"{plain}[libvirt]\nlive_migration_permit_post_copy = True\n"
    residents = guests.domain("g", hosts.MDEV), guests.domain("plain")
    for here, there, strategy in ((post_copy, plain, "cold"), (plain, post_copy, "live")):
        plan = ask(
            published("src", mixed, *residents, nova=here), published("dst", mixed, nova=there)
        )
        assert by_name(plan) == {"g": (strategy, "dst"), "plain": ("live", "dst")}


def test_no_guest_moves_live_to_an_older_hypervisor_unless_nova_skips_that_check(ask):
    source = fleets.hypervisor("src", guests=[fleets.guest("g")], qemu="8.2.2")
    older, newer = fleets.hypervisor("a", qemu="8.2.1"), fleets.hypervisor("b", qemu="10.0.0")
    assert by_name(ask(source, older, newer)) == {"g": ("live", "b")}
    assert by_name(ask(source, older)) == {"g": ("cold", "a")}
    source["status"]["gpu"]["mobility"]["leavesForOlderHypervisor"] = True
    assert by_name(ask(source, older)) == {"g": ("live", "a")}


def test_a_full_card_keeps_the_name_of_its_type(host, configured, published, ask, cli, tmp_path):
    nova = '[pci]\ndevice_spec = {"address": {"bus": "41", "function": "[4-7]"}, "managed": "no"}\n'
    vfs = hosts.add_l40s(host, OTHER)

    def run(*arguments):
        config = configured(host, nova=nova)
        with config.open("a") as file:
            file.write("[placement]\nenabled = no\n[kubernetes]\nenabled = no\n")
        return json.loads(cli("--config-file", config, *arguments, "--format", "json").out)

    def flavors():
        found = run("generate", "flavors", "--vgpu", f"{OTHER}=1155")["flavors"]
        return [flavor["name"] for flavor in found]

    run("sync")
    before = flavors()
    for vf in vfs:
        host.add_vendor_vfio(vf, {}, current=1155)
    knowing = published("src", host, nova=nova)
    assert (flavors(), "24q" in before[0]) == (before, True)
    shutil.rmtree(tmp_path / "state")
    counted = ask(knowing, published("new", host, nova=nova), command=("fleet", "--type", "24Q"))
    assert [row["host"] for row in counted["hosts"]] == ["new", "src"]


EXPLAINED = """\
[pci]
report_in_placement = {in_placement}
device_spec = {{"address": "b1:00.0", "live_migratable": "no"}}
device_spec = {{"vendor_id": "10de", "product_id": "20f1"}}
device_spec = {{"vendor_id": "10de", "product_id": "1aef"}}
alias = {{"name": "vga", "vendor_id": "10de", "product_id": "20f1"}}
alias = {{"name": "audio", "vendor_id": "10de", "product_id": "1aef"}}
alias = {{"name": "live", "vendor_id": "10de", "product_id": "20f1", "live_migratable": "yes"}}
alias = {{"name": "cold", "vendor_id": "10de", "product_id": "20f1", "live_migratable": "no"}}
{more}
"""
UNTYPED = 'alias = {"name": "two", "vendor_id": "10de", "product_id": "20f1"}\n'
TYPED = UNTYPED.replace("}", ', "device_type": "type-PCI"}')


@pytest.mark.parametrize(
    ("properties", "in_placement", "more", "step"),
    [
        ("pci_passthrough:alias=vga:1,audio:1", True, "", None),
        ("pci_passthrough:alias=vga:1,audio:2", True, "", "count"),
        ("pci_passthrough:alias=live:1", True, "", "alias"),
        ("pci_passthrough:alias=cold:1", True, "", None),
        ("pci_passthrough:alias=cold:2", True, "", "count"),
        ("pci_passthrough:alias=vga:2", True, "", None),
        ("pci_passthrough:alias=vga:2 resources:PCPU=4", True, "", "NUMA"),
        ("pci_passthrough:alias=vga:2 resources1:PCPU=4 hw:numa_nodes=2", True, "", None),
        ("pci_passthrough:alias=vga:2 hw:pmem=small", True, "", "NUMA"),
        ("pci_passthrough:alias=two:1", True, 2 * TYPED, "alias"),
        ("pci_passthrough:alias=two:1", False, 2 * TYPED, None),
        ("pci_passthrough:alias=vga:1", False, 2 * UNTYPED, "alias"),
        ("gpu:number='3', pci_passthrough:alias='vga:3'", True, "", "count"),
        ("gpu:number='1', pci_passthrough:alias='vga:1, audio:2'", True, "", "count"),
        ("gpu:number=3, pci_passthrough:alias=vga:3", True, "", "count"),
    ],
)
def test_explain_ends_where_nova_does(
    mixed, published, cli, tmp_path, properties, in_placement, more, step
):
    mixed.write(TWO, numa_node=0)
    mixed.add("0000:b1:00.1", "10de:1aef", "040300", numa=1)
    host = published("src", mixed, nova=EXPLAINED.format(in_placement=in_placement, more=more))
    host["status"]["gpu"]["numaNodes"] = [{"id": 0}, {"id": 1}]
    (tmp_path / "fleet.json").write_text(json.dumps([host]))
    done = cli(
        "explain", "--fleet", tmp_path / "fleet.json", "--property", properties, "--format", "json"
    )
    assert (done.status, json.loads(done.out)["hosts"][0]["step"]) == (int(bool(step)), step)


@pytest.mark.parametrize("other", ["resources:VCPU=2", "hw:cpu_policy=dedicated"])
def test_explain_refuses_the_cpus_that_novas_api_refuses(cli, tmp_path, other):
    (tmp_path / "fleet.json").write_text(json.dumps([fleets.hypervisor("a")]))
    done = cli(
        "explain", "--fleet", tmp_path / "fleet.json", "--property", "resources:PCPU=2", other
    )
    assert (done.status, "Nova refuses" in done.err) == (2, True)
