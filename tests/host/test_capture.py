import gzip
import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from lab import hosts, paths
from node_agent.host import archive

DATA = paths.TEST_DATA


def tarball(path, *members):
    with tarfile.open(path, "w:gz") as packed:
        for name, kind, value in members:
            member = tarfile.TarInfo(name)
            member.type = kind
            if kind == tarfile.REGTYPE:
                member.size = len(value)
                packed.addfile(member, io.BytesIO(value))
            else:
                member.linkname = value
                packed.addfile(member)
    return path


def assert_refused(done, cause):
    assert done.status == 2
    assert cause in done.err
    assert done.out == ""


@pytest.fixture
def saved(mixed, cli, tmp_path):
    assert cli("capture", tmp_path / "host.tar.gz", "--sysroot", mixed.root).status == 0
    return tmp_path / "host.tar.gz"


def test_a_capture_replays_to_the_same_result_faults_included(mixed, cli, discover, tmp_path):
    hosts.add_l40s(mixed, "0000:26:00.0")
    hosts.add_t4(mixed, "10001:01:00.0")
    mixed.add("0000:41:00.0", "10de:20f1", power_state="D3hot", group=False)
    mixed.write("0000:b1:00.0", numa_node="garbled")
    first, second = tmp_path / "first.tar.gz", tmp_path / "second.tar.gz"

    cli("capture", first, "--sysroot", mixed.root)
    cli("capture", second, "--sysroot", first)

    assert len(discover(first)["gpuDevices"]) == 6
    assert discover(first) == discover(mixed)
    assert first.read_bytes() == second.read_bytes()


def test_this_machine_replays_to_the_same_result(cli, discover, tmp_path):
    live = discover(Path("/"))
    assert cli("capture", tmp_path / "live.tar.gz").status == 0
    assert discover(tmp_path / "live.tar.gz") == live


def test_a_name_from_pci_ids_travels_with_the_capture(host, cli, discover, tmp_path):
    host.add("0000:41:00.0", "10de:2684", "030000")
    names = "10de  NVIDIA Corporation\n# note\n\t2684  AD102 [GeForce RTX 4090]\n\t2685  Other"
    host.write(host.root / "usr/share/hwdata", **{"pci.ids": names})
    cli("capture", tmp_path / "host.tar.gz", "--sysroot", host.root)
    assert discover(tmp_path / "host.tar.gz")["gpuDevices"][0]["model"] == "GeForce RTX 4090"


def test_serial_numbers_and_secrets_stay_behind(mixed, cli, tmp_path):
    card = mixed.path("0000:b1:00.0")
    mixed.write(card, vpd="SECRET", serial_number="SECRET", unique_id="SECRET")
    (card / "config").write_bytes((card / "config").read_bytes() + b"SECRET")
    mixed.write(mixed.root / "proc", cmdline="SECRET")
    mixed.write(mixed.path("0000:17:00.4") / hosts.MDEV / "nvidia", vm_name="SECRET")
    (tmp_path / "outside").write_text("SECRET")
    (card / "revision").symlink_to(tmp_path / "outside")

    assert cli("capture", tmp_path / "host.tar.gz", "--sysroot", mixed.root).status == 0

    content = gzip.decompress((tmp_path / "host.tar.gz").read_bytes())
    assert b"0x20f1" in content
    assert b"SECRET" not in content


def test_a_suspended_device_is_not_woken(host, cli, tmp_path):
    host.add("0000:41:00.0", "10de:20f1", power_state="D3cold", current_link_width=16)
    cli("capture", tmp_path / "host.tar.gz", "--sysroot", host.root)
    with tarfile.open(tmp_path / "host.tar.gz") as packed:
        names = {os.path.basename(name) for name in packed.getnames() if "41:00.0/" in name}
    assert "class" in names
    assert not names & {"config", "current_link_width"}


def test_a_capture_of_format_1_opens(discover):
    expected = json.loads((DATA / "capture-v1.expected.json").read_text())
    for gpu, wanted in zip(
        discover(DATA / "capture-v1.tar.gz")["gpuDevices"], expected, strict=True
    ):
        assert wanted.items() <= gpu.items()


@pytest.mark.parametrize("flags", ["-cf", "-czf", "-cJf"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_tarball_that_tar_made_opens(mixed, discover, tmp_path, flags, wrapped):
    where = [tmp_path, mixed.root.name] if wrapped else [mixed.root, "."]
    subprocess.run(["tar", flags, tmp_path / "any name", "-C", *where], check=True)
    assert discover(tmp_path / "any name") == discover(mixed)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: b"not a tarball\n" * 100, id="text"),
        pytest.param(lambda data: data[: len(data) // 2], id="cut"),
        pytest.param(lambda data: data[:-6] + b"\0\0" + data[-4:], id="checksum"),
        pytest.param(lambda data: data[:900] + bytes(50) + data[950:], id="overwritten"),
        pytest.param(lambda data: gzip.decompress(data)[:2048], id="cut between entries"),
    ],
)
def test_a_corrupt_tarball_is_refused(saved, cli, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    assert_refused(cli("discover", "--sysroot", saved), "corrupt")


@pytest.mark.parametrize(
    "members",
    [
        [("../escaped", tarfile.REGTYPE, b"x")],
        [("/escaped", tarfile.REGTYPE, b"x")],
        [("sys", tarfile.SYMTYPE, "/sys")],
        [("sys/up", tarfile.SYMTYPE, "../..")],
        [("sys/hard", tarfile.LNKTYPE, "../escaped")],
        [("sys/a", tarfile.SYMTYPE, ".."), ("sys/b", tarfile.SYMTYPE, "a/..")],
        [("sys/a", tarfile.SYMTYPE, ".."), ("sys/a/file", tarfile.REGTYPE, b"x")],
        [("sys/loop", tarfile.SYMTYPE, "loop")],
    ],
)
def test_a_tarball_that_points_outside_itself_is_refused(cli, tmp_path, members):
    done = cli("discover", "--sysroot", tarball(tmp_path / "bad.tar.gz", *members))
    assert_refused(done, "outside")


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_tarball_with_a_hosts_usual_links_opens(mixed, discover, tmp_path, wrapped):
    expected = discover(mixed)
    links = {
        "dev/fd": "/proc/self/fd",
        "dev/stdin": "/proc/self/fd/0",
        "dev/core": "/proc/kcore",
        "proc/self": "4242",
        "proc/4242/root": "/",
        "etc/mtab": "../../../proc/mounts",
        "etc/loop": "loop",
    }
    for name, target in links.items():
        (mixed.root / name).parent.mkdir(parents=True, exist_ok=True)
        (mixed.root / name).symlink_to(target)
    where = [tmp_path, mixed.root.name] if wrapped else [mixed.root, "."]
    subprocess.run(["tar", "-cf", tmp_path / "host.tar", "-C", *where], check=True)
    assert discover(tmp_path / "host.tar") == expected


@pytest.mark.parametrize("climb", ["", "../" * 20])
@pytest.mark.parametrize(("name", "target"), [("dev", "outside"), ("dev/kmsg", "outside/kmsg")])
def test_a_link_that_leaves_the_tarball_is_never_followed(tmp_path, climb, name, target):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kmsg").write_text("SECRET")
    link = name, tarfile.SYMTYPE, f"{climb}{tmp_path / target}"
    tree = archive.load_archive(str(tarball(tmp_path / "host.tar.gz", link)))
    assert tree.resolve("dev/kmsg") is None
    with pytest.raises(OSError, match=r"No such file|symbolic links"):
        tree.read("dev/kmsg")


def test_a_tarball_that_unpacks_too_large_is_refused(cli, tmp_path):
    with gzip.open(tmp_path / "large.tar.gz", "wb", compresslevel=1) as packed:
        for _ in range((archive.MAX_BYTES >> 20) + 1):
            packed.write(bytes(1 << 20))
    assert_refused(cli("discover", "--sysroot", tmp_path / "large.tar.gz"), "too large")


def test_a_capture_from_a_newer_agent_is_refused(cli, tmp_path):
    newer = tarball(tmp_path / "new.tar.gz", ("capture.json", tarfile.REGTYPE, b'{"version": 3}'))
    assert_refused(cli("discover", "--sysroot", newer), "newer agent")


@pytest.mark.parametrize("text", [b"{", b'{"version": Infinity}', b"[" * 100_000], ids=len)
def test_a_capture_with_a_spoilt_manifest_is_refused(cli, tmp_path, text):
    spoilt = tarball(tmp_path / "spoilt.tar.gz", ("capture.json", tarfile.REGTYPE, text))
    assert_refused(cli("discover", "--sysroot", spoilt), "is corrupt")


def test_a_missing_or_empty_sysroot_is_not_a_host_without_gpus(cli, tmp_path):
    assert_refused(cli("discover", "--sysroot", tmp_path / "absent"), "does not exist")
    assert_refused(cli("discover", "--sysroot", tmp_path), "sys/bus/pci/devices")
    assert_refused(cli("discover", "--sysroot", ""), "empty")


def test_a_folder_whose_devices_lie_outside_it_is_refused(host, mixed, cli):
    (host.devices / "0000:b1:00.0").symlink_to(mixed.path("0000:b1:00.0"))
    assert_refused(cli("discover", "--sysroot", host.root), "outside")


def test_a_capture_that_fails_leaves_the_earlier_one(saved, mixed, cli, tmp_path):
    before = saved.read_bytes()
    assert_refused(cli("capture", saved, "--sysroot", tmp_path / "absent"), "does not exist")
    assert_refused(
        cli("capture", tmp_path / "no/x.tar.gz", "--sysroot", mixed.root), "Cannot write"
    )
    assert_refused(cli("capture", tmp_path, "--sysroot", mixed.root), "not a regular file")
    assert saved.read_bytes() == before
