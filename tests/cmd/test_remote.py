"""The commands that reach a host through its Hypervisor, with nothing but a kubeconfig."""

import json

import pytest

from lab import agent as node_agent
from lab import faults, guests, hosts
from lab.waiting import until

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
ANNOTATION, CLASS = "node-agent.c5c3.io/fence", "CUSTOM_PCI_10DE_20F1:1"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"


@pytest.fixture
def desk(kubernetes, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubernetes.admin_kubeconfig))
    return lambda *arguments: node_agent.command("--config-file", "/dev/null", *arguments)


def annotation(kubernetes, name):
    return kubernetes.hypervisor(name)["metadata"].get("annotations", {}).get(ANNOTATION)


def test_it_sees_what_the_host_sees_and_says_how_old_that_is(desk, agent, mixed, kubernetes):
    name = agent.name
    agent.set_guests(guests.domain("g", hosts.MDEV))
    faults.log_xid(mixed, A2, 119)
    agent.command("sync")
    assert desk("discover", "--host", name).stdout.startswith(agent.command("discover").stdout)
    assert "seconds ago" in desk("discover", "--host", name).stdout.splitlines()[-1].replace(
        "1 second ", "1 seconds "
    )
    done = desk("doctor", "--host", name, "--format", "json")
    result = json.loads(done.stdout)
    assert result["findings"] == [each for each in agent.findings() if each["severity"] != "info"]
    assert (done.returncode, result["ageSeconds"] < 60, result["silent"]) == (1, True, False)
    spec = {"renewTime": "2020-01-01T00:00:00.000000Z", "leaseDurationSeconds": 600}
    kubernetes.call("POST", LEASES, {"metadata": {"name": name}, "spec": spec})
    screen = desk("show", A2, "--host", name).stdout
    assert ("is silent, so this is old" in screen, "Next step:  reset" in screen) == (True, True)
    done = desk("fence", ONE, "--reason", "fan", "--host", name)
    assert (done.returncode, "may still be schedulable" in done.stderr) == (1, True)
    assert json.loads(annotation(kubernetes, name)) == {ONE: "fan"}


def test_fence_and_unfence(desk, agent, cloud, kubernetes, placement):
    name, reason = agent.name, 'a "loud" fan, 85 °C'
    with agent.running():
        cloud.wait_until_synced(name)
        assert desk("fence", ONE, "--reason", "x", "--host", name, "--dry-run").returncode == 0
        assert annotation(kubernetes, name) is None
        assert desk("fence", "b1:00.0", "--reason", reason, "--host", name).returncode == 0
        assert placement.candidates(name, CLASS) == [f"{name}_{TWO.upper()}"]
        assert cloud.fences(name)[ONE]["reason"] == reason
        assert desk("fence", "all", "--reason", "rack", "--host", name).returncode == 0
        assert placement.candidates(name, CLASS) == placement.candidates(name, "VGPU:1") == []
        agent.json("fence", TWO, "--reason", "on the host")
        assert desk("unfence", "17:00.5", "--host", name).returncode == 0
        done = desk("unfence", "all", "--host", name)
        assert (done.returncode, f"has to be done on {name}" in done.stderr) == (1, True)
        until(lambda: placement.candidates(name, CLASS) == [f"{name}_{ONE.upper()}"])
        assert annotation(kubernetes, name) is None
        assert "no such fence" in desk("unfence", ONE, "--host", name).stderr


def test_bad_input_changes_nothing(desk, agent, kubernetes):
    name = agent.name
    assert "says nothing of its GPUs" in desk("discover", "--host", name).stderr
    agent.json("sync")
    for command in (["discover"], ["doctor"], ["show", A2], ["fence", A2, "--reason", "x"]):
        done = desk(*command, "--host", f"{name}x")
        assert (done.returncode, f"nearest names are {name}" in done.stderr) == (2, True)
    done = desk("fence", "0000:18:00.0", "--reason", "x", "--host", name)
    assert (done.returncode, A2 in done.stderr) == (2, True)
    assert desk("unfence", "nonsense", "--clear-faults", "--host", name).returncode == 2
    kubernetes.annotate(name, ANNOTATION, "{oops")
    assert desk("fence", A2, "--reason", "x", "--host", name).returncode == 1
    assert annotation(kubernetes, name) == "{oops"
    kubernetes.merge(kubernetes.path(name) + "/status", {"status": {"gpu": {"devices": [7]}}})
    done = desk("discover", "--host", name)
    assert (done.returncode, "is malformed" in done.stderr) == (1, True)


def test_one_cause_on_many_hosts_is_one_line(desk, kubernetes, name):
    finding = {"code": f"CODE_{name}", "severity": "error", "message": "m\033[2J", "remedy": "r"}
    for number, findings in enumerate(([finding] * 2, [finding], [], [7])):
        kubernetes.create_hypervisor(f"{name}-{number}")
        status = {"status": {"gpu": {"findings": findings}}}
        kubernetes.merge(kubernetes.path(f"{name}-{number}") + "/status", status)
    result = json.loads(desk("doctor", "--all", "--format", "json").stdout)
    (group,) = (each for each in result["findings"] if each["code"] == finding["code"])
    assert (group["hosts"], group["count"], group["message"]) == (
        [f"{name}-0", f"{name}-1"],
        3,
        "m?[2J",
    )
    assert f"{name}-3" in result["unknownHosts"]
    done = desk("doctor", "--all")
    assert (done.returncode, done.stdout.count(finding["code"])) == (1, 1)


def test_fence_all_on_the_host(agent, mixed, placement):
    agent.json("sync")
    assert len(agent.json("fence", "all", "--reason", "rack")["fences"]) == 3
    assert (
        placement.candidates(agent.name, CLASS) == placement.candidates(agent.name, "VGPU:1") == []
    )
    faults.log_xid(mixed, A2, 48)
    done = agent.command("unfence", "all")
    assert (done.returncode, len(placement.candidates(agent.name, CLASS))) == (1, 2)
    assert agent.json("unfence", "all", "--clear-faults")["fences"] == []
    assert "no fence to lift" in agent.command("unfence", "all").stderr


def test_the_kubeconfig_is_found_as_kubectl_finds_it(desk, kubernetes, monkeypatch, tmp_path):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").symlink_to(kubernetes.admin_kubeconfig)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    done = desk("fleet")
    assert (done.returncode, "absent" in done.stderr) == (2, True)
    assert desk("fleet", "--kubeconfig", kubernetes.admin_kubeconfig).returncode == 0
    monkeypatch.delenv("KUBECONFIG")
    assert desk("fleet").returncode == 0


def test_faults_are_cleared_from_a_desk_and_an_old_request_clears_no_later_one(
    desk, agent, cloud, kubernetes, mixed
):
    name, key = agent.name, "node-agent.c5c3.io/unfence"
    agent.configure(health={"interval": 0.2})
    faults.log_xid(mixed, ONE, 48)
    with agent.running():
        until(lambda: ONE in cloud.fences(name))
        assert desk("fence", ONE, "--reason", "x", "--host", name).returncode == 0
        assert desk("unfence", ONE, "--clear-faults", "--host", name, "--dry-run").returncode == 0
        assert set(cloud.fences(name)[ONE]["sources"]) == {"annotation", "fault"}
        done = desk("unfence", ONE, "--clear-faults", "--host", name)
        assert (done.returncode, "Cleared: Xid48" in done.stdout) == (0, True), done
        until(lambda: cloud.fences(name) == {})
        assert not kubernetes.hypervisor(name)["metadata"].get("annotations")
        done = desk("unfence", "18:00.0", "--force", "--host", name)
        assert (done.returncode, "no GPU at 0000:18:00.0" in done.stderr) == (1, True)

        faults.log_xid(mixed, ONE, 48)
        until(lambda: ONE in cloud.fences(name))
        old = {"id": "old", "time": 1e9, "address": ONE, "clearFaults": True}
        patch = {"metadata": {"annotations": {key: json.dumps(old)}}}
        kubernetes.merge(kubernetes.path(name), patch)
        answer = until(lambda: kubernetes.hypervisor(name)["status"]["gpu"].get("unfenceAnswer"))
        assert ("is old" in answer["errors"][0], ONE in cloud.fences(name)) == (True, True)
