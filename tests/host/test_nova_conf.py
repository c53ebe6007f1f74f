import pytest
import yaml

from node_agent.host.nova.source import NovaSource
from node_agent.host.nova.usual_files import UsualFiles
from node_agent.host.sysroot import open_sysroot
from node_agent.model.pci import PciAddress, PciFunction, PciId
from node_agent.policy.nova.matching import spec_matches

CLEAN = """\
[DEFAULT]
transport_url = rabbit://nova:hunter2@rabbit/
[pci]
report_in_placement = True
device_spec = {"address": "0000:b1:00.0", "traits": "fast"}
alias = {"name": "a100", "vendor_id": "10de", "product_id": "20f1"}
[devices]
enabled_mdev_types = nvidia-746
[mdev_nvidia-746]
device_addresses = 0000:17:00.4,0000:17:00.5
"""


@pytest.fixture
def read(tmp_path):
    def run(*contents):
        paths = [tmp_path / f"{index}.conf" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return NovaSource().read([str(path) for path in paths])

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \t\n").rstrip(),
        CLEAN.replace(" = ", "="),
        CLEAN.replace(" = ", ": "),
        CLEAN.replace("[pci]", "[PCI]").replace(".4,", ".4 , ").replace(".5\n", ".5,\n"),
        CLEAN.replace("= nvidia-746", '= "nvidia-746"'),
        CLEAN.replace("enabled_mdev", "enabled_vgpu").replace("[mdev_", "[vgpu_"),
        CLEAN.replace("device_spec", "passthrough_whitelist"),
    ],
)
def test_an_ordinary_file_gives_the_same_answer_as_a_clean_one(read, content):
    clean = read(CLEAN)
    assert (len(clean.config.specs), clean.findings) == (1, ())
    assert read(content) == clean


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (CLEAN.encode("utf-8-sig"), 1),
        (CLEAN.encode("utf-16"), 1),
        (CLEAN.encode() + b"# \xe4\n", 11),
    ],
)
def test_an_encoding_that_nova_refuses_is_read_and_reported(read, content, line):
    reading = read(content)
    (finding,) = reading.findings
    assert (finding.code.name, reading.obstacle) == ("NOVA_CONFIG_ENCODING", None)
    assert f"0.conf:{line}:" in finding.message
    assert reading.config == read(CLEAN).config


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("[x]\npassword hunter2", "NOVA_CONFIG_SYNTAX"),
        ("[pci]\nreport_in_placement = true\n  password = hunter2", "NOVA_CONFIG_SYNTAX"),
        ('[pci]\ndevice_spec = {"address": "*"}\n  password = hunter2', "DEVICE_SPEC_INVALID"),
        ('[pci]\ndevice_spec = {"vendor_id": 4318}', "DEVICE_SPEC_INVALID"),
        ('[pci]\ndevice_spec = {"devname": "eth0"}', "DEVICE_SPEC_INVALID"),
        ('[pci]\ndevice_spec = ["0000:b1:00.0"]', "DEVICE_SPEC_INVALID"),
        ('[pci]\ndevice_spec = {"traits": "CUSTOM_a b"}', "DEVICE_SPEC_INVALID"),
        ('[pci]\ndevice_spec = {"traits": "$hunter2"}', "NOVA_CONFIG_SYNTAX"),
        ('[pci]\ndevice_spec = {"traits": "$host"}', "NOVA_NOT_CHECKED"),
        ("[devices]\nenabled_mdev_types = $host\n[DEFAULT]\nhost = $host", "NOVA_CONFIG_SYNTAX"),
        ("[devices]\nenabled_mdev_types = $mine\n[DEFAULT]\nmine = a", "NOVA_CONFIG_SYNTAX"),
        ('[pci]\ndevice_spec = {"address": {"bus": "%sx"}}' % ("(|)" * 40), "DEVICE_SPEC_INVALID"),
        ("[pci]\ndevice_spec = [%s{}]" % ("{}," * 2048), "NOVA_NOT_CHECKED"),
        ('[pci]\nalias = {"name": "b", "live_migratable": true}', "ALIAS_INVALID"),
        (
            '[pci]\nalias = {"name": "a100", "vendor_id": "10de", "product_id": "20b0"}',
            "ALIAS_INVALID",
        ),
        (
            "[mdev_nvidia-746]\ndevice_addresses = 17:00.4\n  password = hunter2",
            "MDEV_CONFIG_INVALID",
        ),
        ("[mdev_nvidia-746]\nmax_instances = 0", "MDEV_CONFIG_INVALID"),
        ("[mdev_nvidia-746]\nmdev_class = gpu", "MDEV_CONFIG_INVALID"),
        ("[devices]\nenabled_mdev_types = a\n  password = hunter2", "MDEV_TYPE_UNSUPPORTED"),
        ("[devices]\nenabled_mdev_types = a, b", "NOVA_OPTION_IGNORED"),
        ("[vgpu_nvidia-746]\nmax_instances = 2", "NOVA_OPTION_IGNORED"),
    ],
)
def test_a_mistake_is_found_at_its_file_and_line_and_no_password_shows(read, lines, code):
    reading = read(CLEAN, f"# comment\n{lines}\n")
    (finding,) = reading.findings
    assert finding.code.name == code
    assert "1.conf:3:" in finding.message
    assert "hunter2" not in repr(reading)


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        ('{"address": ', '{"address":\N{NO-BREAK SPACE}', "no-break space"),
        ("= nvidia-746", "= nvidia-746  # 4 GB", "comment after a value"),
        ("\nalias", "\n  alias", "indented lines"),
    ],
)
def test_a_mistake_that_is_hard_to_see_is_pointed_out(read, old, new, hint):
    assert hint in read(CLEAN.replace(old, new)).findings[0].message


def test_specs_accumulate_and_other_options_come_from_the_last_file(tmp_path):
    (tmp_path / "nova.conf").write_text(CLEAN)
    (tmp_path / "d").mkdir()
    (tmp_path / "d/2.conf").write_text("[devices]\nenabled_mdev_types = last\n")
    (tmp_path / "d/1.conf").write_text("[devices]\nenabled_mdev_types = a\n[pci]\ndevice_spec = {}")
    (tmp_path / "d/3.conf.bak").write_text("nonsense")
    config = NovaSource().read([str(tmp_path / "nova.conf"), str(tmp_path / "d")]).config
    assert [spec.place.removeprefix(str(tmp_path)) for spec in config.specs] == [
        "/nova.conf:5",
        "/d/1.conf:4",
    ]
    assert [section.type for section in config.mdev_sections] == ["last"]


@pytest.mark.parametrize(
    ("address", "matched"),
    [
        ('"17:00.0"', {"0000:17:00.0", "0001:17:00.0"}),
        ('"0000:17:00.0"', {"0000:17:00.0", "0000:17:00.4"}),
        ('":17:.4"', {"0000:17:00.4"}),
        ('{"bus": "1", "function": "0"}', {"0000:17:00.0", "0001:17:00.0", "0000:1a:00.0"}),
    ],
)
def test_address_patterns(read, address, matched):
    (spec,) = read(f'[pci]\ndevice_spec = {{"address": {address}}}').config.specs
    ids, parse = PciId("10de", "25b6"), PciAddress.parse
    functions = [
        *(PciFunction(parse(a), ids) for a in ("0000:17:00.0", "0001:17:00.0", "0000:1a:00.0")),
        PciFunction(parse("10000:17:00.0"), ids),
        PciFunction(parse("0000:17:00.4"), ids, parse("0000:17:00.0")),
    ]
    assert {str(each.address) for each in functions if spec_matches(spec, each)} == matched


def test_the_documented_examples(shared, read):
    def sample(name):
        return (shared / "samples/nova-conf" / name).read_text()

    mig = read(sample("mdev-a100-mig.conf")).config.mdev_sections
    assert [(each.resource_class[-3:], len(each.addresses)) for each in mig] == [
        ("700", 3),
        ("699", 1),
        ("697", 2),
    ]
    (default,) = read(sample("mdev-max-instances.conf")).config.mdev_sections
    assert (default.addresses, default.max_instances) == ((), 24)

    a16 = read(sample("pci-a16-vf.conf"), "[filter_scheduler]\npci_in_placement = true\n")
    assert [(s.resource_class, s.managed) for s in a16.config.specs] == [
        ("CUSTOM_A16_16A", False),
        ("CUSTOM_A16_8A", False),
    ]
    assert (len(a16.config.aliases), a16.findings) == (2, ())

    helm = yaml.safe_load(sample("pci-h100-helm-values.yaml"))
    pci = helm["conf"]["overrides"]["nova_compute"]["hosts"][0]["conf"]["nova"]["pci"]
    aliases = "".join(f"alias = {value}\n" for value in pci["alias"]["values"])
    h100 = read(f"[pci]\n{aliases}device_spec = {pci['device_spec']}\n")
    assert (len(h100.config.specs), len(h100.config.aliases), h100.findings) == (2, 2, ())


def test_references_are_followed_across_files(read):
    spec = '{"address": {"slot": "00$", "bus": "${vnc.bus}"}, "traits": "on_$host,a$$b"}'
    first = f"[DEFAULT]\nhost = old\n[pci]\ndevice_spec = {spec}\n[vnc]\nbus = b1"
    (found,) = read(first, "[DEFAULT]\nconsole_host = hv1\nhost = $console_host").config.specs
    assert found.traits == {"CUSTOM_ON_HV1", "CUSTOM_A_B"}
    assert spec_matches(found, PciFunction(PciAddress.parse("0000:b1:00.0"), PciId("10de", "20f1")))


@pytest.mark.parametrize(
    ("flags", "winner"),
    [
        ("--config-file=/etc/nova/nova.conf", "file"),
        ("--config-file /etc/nova/nova.conf --config-dir /etc/nova/nova.conf.d", "folder"),
        ("", "folder"),
        (None, "file"),
    ],
)
def test_files_and_folders_come_in_nova_computes_order(host, tmp_path, flags, winner):
    file, folder = tmp_path / "nova.conf", tmp_path / "nova.conf.d"
    folder.mkdir()
    source = UsualFiles(open_sysroot(str(host.root)), [str(file)], [str(folder)])
    (folder / "gpu.conf").write_text("[devices]\nenabled_mdev_types = folder\n")
    file.write_text('[pci]\ndevice_spec = {"address": "b1:00.0"}\n')
    assert source.read().findings == ()

    file.write_text("[devices]\nenabled_mdev_types = file\n")
    if flags is not None:
        words = ("/usr/bin/python3", "/usr/bin/nova-compute", *flags.split(), "")
        host.write(host.root / "proc/812", cmdline="\0".join(words))
    reading = source.read()
    assert [each.type for each in reading.config.mdev_sections] == [winner]
    assert [each.code.name for each in reading.findings] == ["NOVA_ORDER_UNKNOWN"] * (flags is None)
