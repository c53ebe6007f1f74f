"""After a page: which card, where it sits, who is hurt and what to do."""

import json
import os
import pty
import subprocess

import pytest
import yaml

from lab import faults, guests, hosts, paths
from lab.agent import Agent
from lab.promtool import promtool
from lab.waiting import until

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
UUID, GUEST = "GPU-0a1b2c3d-1111-2222-3333-444455556666", "instance-00000001"
NAMES = ("payroll-db", "gpu.small", "acme-finance")


@pytest.fixture
def equipped(mixed):
    faults.boot(mixed)
    faults.give_serial(mixed, A2, 0x48B02D1234567890)
    hosts.add_nameplate(mixed, A2, "570.133.10", "94.07.5B.00.55", UUID, slot="7")
    link = {"current_link_width": 8, "current_link_speed": "16.0 GT/s PCIe"}
    mixed.write(A2, **link, max_link_width=16, max_link_speed="16.0 GT/s PCIe")
    return mixed


def with_tenant(agent):
    agent.configure(health={"grace": 0})
    agent.set_guests(guests.domain(GUEST, hosts.MDEV, metadata=guests.nova_metadata(*NAMES)))
    return agent


@pytest.fixture
def alone(equipped, tmp_path):
    """An agent without servers."""
    return with_tenant(Agent(tmp_path / "alone", "hv1", equipped.root, None, None))


def test_one_screen_has_it_all(alone, equipped):
    faults.log_xid(equipped, A2, 119)
    alone.command("sync")
    screen = alone.command("show", "17:00.0").stdout
    facts = (
        "Slot        7",
        "48b02d1234567890",
        UUID,
        "nvidia, version 570.133.10",
        "94.07.5B.00.55",
    )
    for fact in (*facts, "x8 at 16.0 GT/s, of at most x16", "by fault since", *NAMES, "Xid 119"):
        assert fact in screen
    lines = screen.splitlines()
    assert lines[-1].startswith("Next step:  reset. Move any guests off it")
    assert (max(map(len, lines)) <= 120, len(lines) < 30, "\033" in screen) == (True, True, False)
    unknown = alone.json("show", ONE)
    assert [unknown[each] for each in ("slot", "serial", "uuid", "firmwareVersion")] == [None] * 4
    assert "Slot        unknown" in alone.command("show", ONE).stdout


@pytest.mark.parametrize(
    "name",
    [UUID, UUID[4:].upper(), "48-b0-2d-12-34-56-78-90", guests.guest_id(GUEST), GUEST, "17:00.5"],
)
def test_a_card_goes_by_many_names(alone, name):
    assert alone.json("show", name)["pciAddress"] == A2


@pytest.mark.parametrize(("name", "hint"), [("0000:18:00.0", A2), ("instance-00000007", GUEST)])
def test_a_wrong_name_gets_the_nearest(alone, name, hint):
    done = alone.command("show", name)
    assert (done.returncode, hint in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("xid", "step"),
    [
        (13, "none"),
        (78, "wait"),
        (48, "reset"),
        (95, "reset"),
        (79, "reboot"),
        (54, "reseat"),
        (64, "return"),
    ],
)
def test_the_next_step_depends_on_the_xid(alone, equipped, xid, step):
    faults.log_xid(equipped, A2, xid)
    shown = alone.json("show", A2)
    assert shown["nextStep"] == step
    remedies = [
        f["remedy"] for f in alone.findings() if f["code"] in ("GPU_UNHEALTHY", "GPU_DEGRADED")
    ]
    assert remedies == ([] if step == "none" else [shown["nextStepMessage"]])


def test_a_fault_under_a_fence_by_hand_is_said_once(alone, equipped):
    alone.command("fence", A2, "--reason", "fan")
    faults.log_xid(equipped, A2, 48)
    until_when = alone.json("show", A2)["fence"]["until"]
    assert (
        until_when == f"`node-agent unfence {A2} --clear-faults` is run after it has been seen to"
    )


def test_a_vanished_card_keeps_its_slot_and_its_guests_everywhere(agent, cloud, equipped, tmp_path):
    instance = guests.guest_id(GUEST)
    with with_tenant(agent).running():
        cloud.wait_until_synced(agent.name)
        equipped.remove(A2)
        agent.announce_change()
        event = until(
            lambda: [e for e in cloud.events(agent.name) if e["reason"] == "GPUUnhealthy"]
        )
        metrics = agent.api.call("GET", "/metrics").text
    assert ("slot 7" in event[0]["message"], instance in event[0]["message"]) == (True, True)
    assert f'node_agent_gpu_guests{{pci_address="{A2}"}} 1' in metrics
    assert instance in agent.command("discover").stdout
    shown, afar = agent.json("show", instance), agent.json("show", UUID, "--host", agent.name)
    for each in (shown, afar):
        assert (each["slot"], each["guests"][0]["id"], each["nextStep"]) == (
            "7",
            instance,
            "reboot",
        )
    assert shown["guests"][0]["serverName"] == NAMES[0]
    published = json.dumps(
        (cloud.kubernetes.hypervisor(agent.name), cloud.events(agent.name), afar)
    )
    assert not [name for name in NAMES if name in published + metrics + agent.log()]
    faults.boot(equipped)
    assert agent.json("show", A2)["nextStep"] == "reseat"

    # The alert, from those very metrics.
    (tmp_path / "rules.yaml").write_text(
        agent.command("generate", "alerts", "--runbook-url", "u").stdout
    )
    samples = [
        line
        for line in metrics.splitlines()
        if line.startswith(("node_agent_gpu_fault", "node_agent_gpu_loc"))
    ]
    series = [
        {"series": s.rpartition(" ")[0].replace("{", '{instance="hv",'), "values": "1x9"}
        for s in samples
    ]
    labels = {"instance": "hv", "pci_address": A2, "health": "Unhealthy", "reason": "DeviceGone"}
    annotations = {
        "summary": f"{A2} on hv is Unhealthy: DeviceGone",
        "description": f"Slot: 7. Instances: {instance}. `node-agent show {A2}` has the next step.",
        "runbook_url": "u#gpuunhealthy",
    }
    expected = [{"exp_labels": labels | {"severity": "critical"}, "exp_annotations": annotations}]
    case = {"eval_time": "5m", "alertname": "GPUUnhealthy", "exp_alerts": expected}
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": [case]}]
    (tmp_path / "tests.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests})
    )
    promtool("test", "rules", tmp_path / "tests.yaml")


def test_each_alert_has_its_section(cli):
    page = (paths.PROJECT / "docs/troubleshooting.md").read_text()
    groups = yaml.safe_load(cli("generate", "alerts").out)["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        assert (
            rule["annotations"]["runbook_url"] == f"docs/troubleshooting.md#{rule['alert'].lower()}"
        )
        assert f"\n### {rule['alert']}\n" in page


def test_the_report_for_a_vendor_has_the_evidence_and_no_tenant(alone, equipped):
    faults.log_xid(equipped, A2, 64, "pid=7, name=payroll-db, Row remapper failure")
    alone.command("sync")
    report = alone.command("history", A2, "--report").stdout
    for fact in (
        UUID,
        "48b02d1234567890",
        "94.07.5B.00.55",
        "570.133.10",
        "64, pid=7, name=*, Row",
    ):
        assert fact in report
    assert not [name for name in (*NAMES, GUEST) if name in report]
    assert alone.command("history", "--report").returncode == 2


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    command = [paths.NODE_AGENT, *map(str, arguments)]
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    subprocess.run(command, stdout=theirs, stderr=theirs, env=env, timeout=60)
    printed = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    return printed


def test_colour_and_progress_are_for_terminals(alone, tmp_path):
    command = ("--config-file", alone.config, "discover")
    assert "\033[32mHealthy\033[0m" in on_a_terminal(*command)
    assert "\033" not in on_a_terminal(*command, NO_COLOR="1")
    (tmp_path / "fleet.json").write_text("[]")
    assert "\r\033[KReading the fleet" in on_a_terminal(
        "rollout", "--fleet", tmp_path / "fleet.json"
    )
    assert alone.command("rollout", "--fleet", tmp_path / "fleet.json").stderr == ""


def test_tables_fit_120_columns(alone, equipped):
    hosts.add_l40s(equipped, "0000:26:00.0")
    equipped.bind(ONE, "nvgrace_gpu_vfio_pci")
    faults.fall_off_bus(equipped, ONE)
    for command in (["discover"], ["onboard", "--dry-run"], ["topology"]):
        rows = [
            line for line in alone.command(*command).stdout.splitlines() if "  " in line.strip()
        ]
        assert 0 < max(map(len, rows)) <= 120, rows


def test_bash_completes_commands_and_options():
    script = paths.PROJECT / "etc/bash-completion/node-agent"
    ask = 'COMP_WORDS=(node-agent "$@"); COMP_CWORD=$#; _shtab_node_agent node-agent "${!#}"'
    env = os.environ | {"PATH": f"{paths.NODE_AGENT.parent}:{os.defpath}"}

    def completed(*words):
        command = ["bash", "-c", f'. {script}; {ask}; echo "${{COMPREPLY[@]}}"', "bash", *words]
        return subprocess.run(command, capture_output=True, text=True, env=env).stdout.split()

    assert completed("rol") == ["rollout"]
    assert completed("unfence", "--cl") == ["--clear-faults"]


def test_vendor_vfio_capacity_is_in_the_metrics(host, tmp_path):
    first, *others, _ = hosts.add_l40s(host, A2, vfs=4)
    for vf in (first, *others):
        host.write(host.path(vf) / "nvidia", current_vgpu_type=1145)
    agent = Agent(tmp_path / "agent", "hv1", host.root, None, None)
    agent.set_guests(guests.domain(GUEST, first))
    with agent.running():
        until(lambda: agent.api.metric("gpu_vgpus_free", pci_address=A2, type="1145") == 2)
        assert agent.api.metric("gpu_vgpus", pci_address=A2, type="1145") == 3
