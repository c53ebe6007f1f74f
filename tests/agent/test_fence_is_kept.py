"""No command, file or disk puts a broken card back into scheduling, or keeps it there."""

import json
import resource
import subprocess

import pytest

from lab import faults, paths
from lab.waiting import until
from node_agent.model.hypervisor import FENCE_ANNOTATION

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
A100 = "CUSTOM_PCI_10DE_20F1"


@pytest.fixture
def cards(placement, agent, name):
    agent.json("sync")
    return lambda: len(placement.candidates(name, f"{A100}:1"))


@pytest.fixture
def vendor_file(agent, tmp_path):
    (tmp_path / "vendors").mkdir()
    agent.configure(vendor_files={"directory": tmp_path / "vendors"})

    def write(address, healthy):
        device = {"vendor": "examplechip", "model": "EX-200", "uuid": "EX-0", "minor": "0"}
        device |= {"topology": {"busID": address}, "status": {"healthy": healthy}}
        (tmp_path / "vendors/chips.json").write_text(json.dumps([device]))
        return tmp_path / "vendors/chips.json"

    return write


def test_unfence_lifts_only_the_fence_by_hand(cloud, agent, mixed, cards, name):
    agent.json("fence", ONE, "--reason", "fan")
    faults.log_xid(mixed, ONE, 48)
    agent.json("sync")
    done = agent.command("unfence", ONE)
    assert (done.returncode, "--clear-faults" in done.stderr, cards()) == (1, True, 1)
    assert cloud.fences(name)[ONE]["sources"] == ["fault"]
    assert "Cleared: Xid48" in agent.json("unfence", ONE, "--clear-faults")["message"]
    assert cards() == 2


@pytest.mark.parametrize("source", ["vendor file", "annotation", "fault"])
def test_force_releases_nothing_while_another_source_fences(
    kubernetes, placement, agent, mixed, vendor_file, cards, name, source
):
    if source == "vendor file":
        vendor_file(ONE, healthy=False)
    elif source == "annotation":
        kubernetes.annotate(name, FENCE_ANNOTATION, json.dumps({ONE: "fan"}))
    else:
        faults.log_xid(mixed, ONE, 48)
    agent.json("fence", ONE, "--reason", "fan")
    writes = placement.agent_writes()
    for more in ([], ["--clear-faults"] * (source != "fault")):
        assert agent.command("unfence", ONE, "--force", *more).returncode == 1
    assert (cards(), placement.agent_writes()) == (1, writes)


def test_clearing_faults_does_not_give_a_sick_cards_fence_to_another(agent, vendor_file, cards):
    path = vendor_file(ONE, healthy=False)
    agent.json("sync")
    other = path.read_text().replace(ONE, TWO).replace("EX-0", "EX-1")
    path.with_name("more.json").write_text(other)
    agent.json("sync")
    assert agent.command("unfence", ONE, "--force", "--clear-faults").returncode == 1
    assert [each.get("fenced") for each in agent.json("discover")["gpuDevices"]] == [
        None,
        True,
        None,
    ]


def test_an_xid_counts_while_exclude_names_the_card(agent, mixed, cards):
    faults.log_xid(mixed, ONE, 48)
    for ids in ("10de:20f1", None):
        agent.configure(discovery={"exclude": ids})
        agent.json("sync")
    assert cards() == 1


def test_a_fence_outlasts_exclude(cloud, agent, cards, name):
    agent.json("fence", ONE, "--reason", "fan")
    agent.configure(discovery={"exclude": "10de:20f1"})
    agent.json("sync")
    assert (cloud.gpu(name, ONE)["healthReason"], cloud.gpu(name, TWO)) == ("LeftOut", {})
    agent.configure(discovery={"exclude": None})
    agent.json("sync")
    assert cards() == 1

    agent.configure(discovery={"exclude": "10de:20f1"})
    agent.json("unfence", ONE)
    assert cloud.gpu(name, ONE) == {}


def test_a_fence_outlasts_the_rewriting_of_a_vendor_file(
    placement, agent, mixed, vendor_file, name
):
    chip = mixed.add("0000:91:00.0", "1f99:0200", "120000").name
    path = vendor_file(chip, healthy=True)
    agent.json("fence", chip, "--reason", "fan")
    for rewrite in (lambda: path.write_text("[]"), path.unlink):
        rewrite()
        agent.json("sync")
        vendor_file(chip, healthy=True)
        agent.json("sync")
        assert placement.candidates(name, "CUSTOM_PCI_1F99_0200:1") == []


@pytest.mark.parametrize("lost", ["state.json", "state.copy"])
def test_either_state_file_is_enough(agent, cards, lost):
    agent.json("fence", ONE, "--reason", "fan")
    for path in (agent.state_path / lost, agent.state_path / "state.json"):
        path.write_bytes(path.read_bytes()[:300])
        assert agent.json("discover")["gpuDevices"][1]["fenced"]
        agent.json("sync")
    assert (cards(), agent.json("topology", "--pick", 2)["picked"]) == (1, [A2, TWO])
    agent.json("unfence", ONE)
    assert cards() == 2


def test_a_fence_is_made_and_saved_on_a_full_disk(agent, cards):
    (agent.state_path / "state.new").symlink_to("/dev/full")
    assert agent.json("fence", ONE, "--reason", "fan")["warnings"] == []
    assert (agent.json("sync")["changes"], cards()) == ([], 1)
    agent.json("unfence", ONE)
    assert cards() == 2


def test_a_fence_is_made_where_the_state_cannot_be_written_at_all(agent, cards):
    def forbid_writes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = (paths.NODE_AGENT, "--config-file", agent.config, "fence", ONE, "--reason", "fan")
    done = subprocess.run(command, preexec_fn=forbid_writes, capture_output=True, text=True)
    assert (done.returncode, "cannot be saved" in done.stderr, cards()) == (0, True, 1), done
    agent.json("sync")
    assert cards() == 1


def test_the_service_keeps_a_fence_in_memory_until_there_is_room(cloud, agent, mixed, cards, name):
    agent.configure(health={"grace": 0.2, "interval": 0.1}, discovery={"interval": 0.5})
    with agent.running() as process:
        cloud.wait_until_synced(name)
        (agent.state_path / "state.new").symlink_to("/dev/full")
        (agent.state_path / "state.copy").unlink()
        faults.fall_off_bus(mixed, ONE)
        until(lambda: cloud.fences(name).get(ONE, {}).get("effective"))
        until(lambda: "cannot be saved" in cloud.conditions(name)["GPUDiscovered"]["message"])
        assert cards() == 1
        (agent.state_path / "state.new").unlink()
        until(lambda: "OffBus" in (agent.state_path / "state.json").read_text())
        process.kill()
    faults.answer_again(mixed, ONE)
    agent.json("unfence", ONE, "--clear-faults")
    assert cards() == 2
