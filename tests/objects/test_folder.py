"""A folder of `status` stands in for the cluster."""

import json
import os
import time

import pytest

from lab import faults, guests, hosts
from lab.agent import Agent

A2, ONE = "0000:17:00.0", "0000:b1:00.0"
AS_OF = "node-agent.c5c3.io/as-of"
INSTANCE, PROJECT = guests.guest_id("web"), guests.guest_id("acme").replace("-", "")


def with_guests(agent, is_busy):
    metadata = guests.nova_metadata("payroll-db", "gpu.small", "acme")
    domains = [
        guests.domain("web", hosts.MDEV, metadata=metadata),
        guests.domain("batch", ONE, running=False, metadata=metadata),
    ]
    agent.configure(health={"grace": 0})
    agent.set_guests(*domains * is_busy)


@pytest.fixture
def folder(cli, tmp_path):
    """The status of a host with two guests and of an idle one, which have no servers.

    libvirt's test driver lists none of their cards, which `doctor` takes for an error.
    """
    (tmp_path / "fleet").mkdir()
    for name in ("hv1", "hv2"):
        host = hosts.mixed_server(tmp_path / name)
        faults.boot(host)
        agent = Agent(tmp_path / f"{name}-agent", name, host.root, None, None)
        agent.configure(nova={"zone": "east"}, placement={"owner": "agent"})
        with_guests(agent, name == "hv1")
        cli("--config-file", agent.config, "sync")
        printed = cli("--config-file", agent.config, "status")
        (tmp_path / f"fleet/{name}.json").write_text(printed.out)
    return tmp_path / "fleet"


@pytest.fixture
def ask(cli, folder):
    def run(*arguments, status=0):
        done = cli("--config-file", "/dev/null", *arguments, "--fleet", folder, "--format", "json")
        assert done.status == status, done.err
        run.warnings = done.err
        return json.loads(done.out) if done.out else done.err

    return run


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_the_commands_work_from_it(ask):
    assert {move["destination"] for move in ask("preflight", "--host", "hv1")["instances"]} == {
        "hv2"
    }
    assert {row["zone"] for row in ask("fleet")["hosts"]} == {"east"}
    assert ask("doctor", "--all", status=1)["hosts"] == 2
    assert len(ask("discover", "--host", "hv2")["gpuDevices"]) == 3
    shown = ask("show", INSTANCE)
    assert (shown["host"], shown["pciAddress"], shown["guests"][0]["projectId"]) == (
        "hv1",
        A2,
        PROJECT,
    )
    events = ask("history", ONE, "--host", "hv1")["events"]
    assert [event["kind"] for event in events] == ["card", "use"]
    assert "Add --host" in ask("show", A2, status=2)
    assert "No host has published" in ask("show", guests.guest_id("nobody"), status=2)


def test_it_has_no_tenants_name(folder):
    text = (folder / "hv1.json").read_text()
    assert [name in text for name in (PROJECT, "acme", "payroll-db")] == [True, False, False]


@pytest.mark.parametrize("old", ["its time", "the file", "an unreadable time"])
def test_an_old_status_is_a_silent_hosts(ask, folder, old):
    if old == "the file":
        os.utime(folder / "hv2.json", (time.time() - 3700,) * 2)
    else:
        stamp = "2026-01-01T00:00:00Z" if old == "its time" else "yesterday"
        edit(folder / "hv2.json", lambda d: d["metadata"]["annotations"].update({AS_OF: stamp}))
    assert ask("preflight", "--host", "hv1", status=1)["hostsLeftOut"] == {"silent": 1}
    assert ask("doctor", "--all", status=1)["silentHosts"] == ["hv2"]
    assert ask("discover", "--host", "hv2")["silent"]
    if old == "the file":
        assert ask("preflight", "--host", "hv1", "--max-age", "2h")["evictable"]


@pytest.mark.parametrize("content", [b"", b'{"kind": "Hyper', b"error: no\n", b"[1]", b"\0\xff"])
def test_a_broken_file_is_named_and_costs_only_its_host(ask, folder, content):
    (folder / "hv2.json").write_bytes(content)
    counts = ask("fleet")
    assert (counts["unknownHosts"], {row["host"] for row in counts["hosts"]}) == (["hv2"], {"hv1"})
    assert f"{folder}/hv2.json" in ask.warnings
    assert ask("preflight", "--host", "hv1", status=1)["hostsLeftOut"] == {"unreadable": 1}
    assert ask("doctor", "--all", status=1)["unknownHosts"] == ["hv2"]
    assert ask("show", INSTANCE)["host"] == "hv1"
    assert f"{folder}/hv2.json" in " ".join(ask("report")["notes"])


def test_files_as_people_save_them_give_the_same_answer(ask, folder):
    before = ask("fleet")
    text = (folder / "hv1.json").read_text()
    (folder / "hv1.json").write_text(text.replace("\n", "\r\n"), "utf-16")
    (folder / "hv1 (copy).json").write_text(text.replace('"free": 1', '"free": 0'))
    (folder / "hv2.json").rename(folder / "hv2.example.org.json")
    (folder / "notes.txt").write_text("collected on Monday")
    (folder / "._hv1.json").write_bytes(b"\0\5\26\7")
    assert ask("fleet") == before
    assert "another file describes hv1" in ask.warnings


def test_an_empty_folder_is_no_empty_fleet(cli, tmp_path):
    done = cli("fleet", "--fleet", tmp_path)
    assert (done.status, "has no .json file" in done.err) == (2, True)


def test_the_answers_are_those_of_the_cluster(own_cloud, cli, tmp_path):
    (tmp_path / "fleet").mkdir()
    for name in ("hv1", "hv2", "hv3"):
        host = hosts.mixed_server(tmp_path / name)
        faults.boot(host)
        agent = own_cloud.enrol(tmp_path / f"{name}-agent", name, host.root)
        with_guests(agent, name == "hv1")
        if name == "hv3":
            faults.log_xid(host, ONE, 119)
        agent.json("sync")
        writes = own_cloud.writes()
        agent.configure(kubernetes={"enabled": name != "hv2"})
        printed = agent.json("status")
        (tmp_path / f"fleet/{name}.json").write_text(json.dumps(printed))
        stored = own_cloud.kubernetes.hypervisor(name)
        for field in ("gpuDevices", "gpu"):
            assert printed["status"][field] == stored["status"][field]
        assert (printed["spec"]["customTraits"], own_cloud.writes()) == (
            stored["spec"]["customTraits"],
            writes,
        )

    def answer(*arguments):
        done = cli("--config-file", "/dev/null", *arguments, "--format", "json")
        document = json.loads(done.out)
        return done.status, {
            k: v for k, v in document.items() if k not in ("asOf", "ageSeconds", "since")
        }

    for command in (
        "fleet",
        "preflight --host hv1",
        "rollout",
        "explain --property resources:VGPU=1",
        "reslice --free A2-4Q=20 --free A100=0",
        "report",
        "doctor --all",
        "doctor --host hv3",
        "history --host hv3",
        f"show {INSTANCE}",
        f"show {ONE} --host hv3",
        "generate aliases",
        "generate flavors --all",
    ):
        from_cluster = answer(
            *command.split(), "--kubeconfig", own_cloud.kubernetes.admin_kubeconfig
        )
        assert answer(*command.split(), "--fleet", tmp_path / "fleet") == from_cluster, command
