"""A capture replays to the same health and findings, and has no secret and no tenant in it."""

import json
import tarfile

import pytest

from lab import agent as node_agent
from lab import faults, hosts, paths
from lab.agent import Agent

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
SECRET, UUID = "hunter2-secret", "GPU-0a1b2c3d-1111-2222-3333-444455556666"
NOVA = f"""\
[DEFAULT]
transport_url = rabbit://nova:{SECRET}@mq
host = 10de

[pci]
# {SECRET}
report_in_placement = true
device_spec = {{"vendor_id": "$host",
  "product_id": "20f1"}}
alias = {{"name": "t4", "vendor_id": "10de", "product_id": "1eb8"}}
password = {SECRET}
[devices]
mdev_enabled_types = nvidia-746
[placement]
password = {SECRET}
"""


@pytest.fixture
def agent(mixed, tmp_path):
    faults.boot(mixed)
    faults.give_serial(mixed, A2, 0x48B02D1234567890)
    hosts.add_nameplate(mixed, A2, "570.133.10", "94.07.5B.00.55", UUID, slot="7")
    (tmp_path / "nova.conf").write_text(NOVA)
    made = Agent(tmp_path / "agent", "hv1", mixed.root, None, None)
    made.configure(nova={"config_files": tmp_path / "nova.conf"}, health={"grace": 0})
    made.command("sync")
    return made


def replayed(capture, *command):
    conf = capture.with_suffix(".conf")
    conf.write_text(f"[DEFAULT]\nstate_path = {capture}.state\n[placement]\nenabled = false\n")
    done = node_agent.command(
        "--config-file", conf, "--sysroot", capture, *command, "--format", "json"
    )
    return json.loads(done.stdout)


def content(capture):
    with tarfile.open(capture) as tarball:
        return b"".join(tarball.extractfile(each).read() for each in tarball if each.isfile())


def an_xid(agent, host):
    faults.log_xid(host, A2, 48, f"pid=1, name={SECRET}, An uncorrectable double bit error")


def an_xid_of_an_earlier_boot(agent, host):
    an_xid(agent, host)
    agent.command("sync")
    faults.boot(host)


def an_xid_that_was_cleared(agent, host):
    an_xid(agent, host)
    agent.command("sync")
    agent.command("unfence", A2, "--clear-faults")


def a_vanished_card(agent, host):
    host.remove(ONE)


def a_stray_line_in_nova_conf(agent, host):
    text = NOVA.replace('"1eb8"}', f'"1eb8"}}\n  password = {SECRET}')
    (host.root.parent / "nova.conf").write_text(text.replace("= true", f"= true # {SECRET}"))


@pytest.mark.parametrize(
    ("event", "health"),
    [
        (an_xid, ["Unhealthy", "Healthy", "Healthy"]),
        (an_xid_of_an_earlier_boot, ["Unhealthy", "Healthy", "Healthy"]),
        (an_xid_that_was_cleared, ["Healthy"] * 3),
        (a_vanished_card, ["Healthy", "Unhealthy", "Healthy"]),
        (a_stray_line_in_nova_conf, ["Healthy"] * 3),
    ],
)
def test_a_replay_gives_the_same_health_and_findings(agent, mixed, tmp_path, event, health):
    event(agent, mixed)
    agent.json("capture", capture := tmp_path / "host.tar.gz")
    live, replay = agent.json("discover"), replayed(capture, "discover")
    assert [each["health"] for each in replay["gpuDevices"]] == health
    for fence in (*replay["gpu"]["fences"], *live["gpu"]["fences"]):
        del fence["since"]  # No scan has been saved, so each takes its own time for that.
    assert replay == live
    findings = replayed(capture, "doctor")["findings"]
    assert findings == agent.findings()
    assert "NOVA_OPTION_MISSPELT" in [each["code"] for each in findings]
    shown = replayed(capture, "show", A2)
    assert (shown["slot"], shown["driverVersion"], shown["serial"]) == ("7", "570.133.10", None)
    assert not [
        each for each in (SECRET, UUID[4:], "48b02d12") if each.encode() in content(capture)
    ]


def test_only_the_kernels_lines_about_the_gpus_are_kept(agent, mixed, tmp_path):
    kept = [f"vfio-pci {ONE}: resetting", "NVRM: GPU at PCI:0000:17:00: GPU-*"]
    others = [f"audit: cmd={SECRET} {ONE}", f"mlx5_core 0000:02:00.0: {SECRET}"]
    for line in (kept[0], kept[1].replace("GPU-*", UUID), *others):
        faults.log(mixed, line)
    agent.command("fence", TWO, "--reason", SECRET)
    agent.json("capture", capture := tmp_path / "host.tar.gz")
    with tarfile.open(capture) as tarball:
        lines = tarball.extractfile("dev/kmsg").read().decode().splitlines()
    assert [line.partition("] ")[2] for line in lines] == kept
    assert SECRET.encode() not in content(capture)
    assert replayed(capture, "show", TWO)["fence"]["sources"] == ["command"]


def test_a_stored_capture_of_version_2_opens(tmp_path):
    (capture := tmp_path / "host.tar.gz").write_bytes(
        (paths.PROJECT / "tests/data/capture-v2.tar.gz").read_bytes()
    )
    shown = replayed(capture, "show", A2)
    assert (shown["healthReason"], shown["slot"]) == ("Xid48", "7")
    assert "ALIAS_FOR_OTHER_HOSTS" in [
        each["code"] for each in replayed(capture, "doctor")["findings"]
    ]


@pytest.mark.parametrize(
    "line",
    [
        "i915 @: [drm] GPU HANG: ecode 12:1:0020fffe, in acme payroll [1676]",
        "i915 @: [drm] acme payroll[1676] context reset due to GPU hang",
        "i915 @: acme payroll[1676] context reset due to GPU hang",
        "i915 @: Fence expiration time out i915-@:acme payroll[1676]:4a!",
        "xe @: [drm] GT0: Timedout job: seqno=7, guc_id=2, flags=0x0 in acme payroll [1676]",
        "xe @: [drm] Process: acme payroll [1676]",
        "amdgpu @: amdgpu:  for process acme payroll pid 1676 thread acme payroll pid 1677)",
        "amdgpu @: amdgpu:  Process acme payroll pid 1676 thread acme:payroll pid 1677",
    ],
)
def test_no_drivers_line_gives_a_process_away(agent, mixed, tmp_path, line):
    faults.log(mixed, line.replace("@", ONE))
    agent.command("capture", tmp_path / "c.tar.gz")
    with tarfile.open(tmp_path / "c.tar.gz") as capture:
        kept = capture.extractfile("dev/kmsg").read().decode()
    assert ("1676" in kept, "acme" in kept, "payroll" in kept) == (True, False, False)
