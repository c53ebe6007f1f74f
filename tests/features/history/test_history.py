"""What `history` keeps, and what it concludes."""

import json
import shutil
import time

import pytest

from lab import faults, guests, hosts, paths
from lab.agent import Agent
from node_agent.features.history.logbook import Logbook
from node_agent.features.history.model import Event, Kind
from node_agent.features.history.policy import events

ONE, TWO = "0000:b1:00.0", "0000:ca:00.0"


@pytest.fixture
def run(host, cli, tmp_path):
    def command(*arguments):
        done = cli("--config-file", agent.config, *arguments, "--format", "json")
        return json.loads(done.out) if done.out else done

    agent = command.agent = Agent(tmp_path / "agent", "hv", host.root, None, None)
    agent.set_guests()
    put(host, {ONE: 1, TWO: 2})
    command("sync")
    return command


def put(host, serials):
    """Change cards, which takes a reboot."""
    faults.boot(host)
    for address, serial in serials.items():
        if (host.devices / address).exists():
            host.remove(address)
        hosts.add_a100(host, address)
        faults.give_serial(host, address, serial)


def test_it_keeps_faults_fences_and_holders_across_a_reboot_and_says_nothing_twice(run, host):
    run.agent.set_guests(guests.domain("tenant", ONE))
    run("sync")
    faults.log_xid(host, ONE, 119, "pid=7, name=\x1b[2Jtrain")
    run("sync")
    run.agent.configure(libvirt={"uri": "test:///nowhere"})
    run("fence", ONE, "--reason", "fan")
    faults.boot(host)
    run.agent.set_guests()
    run("sync")
    run("unfence", ONE, "--clear-faults")
    found = run("history", ONE)["events"]
    tenant = f"The guest tenant ({guests.guest_id('tenant')})"
    assert [(each["kind"], each["message"].partition(":")[0]) for each in found[1:]] == [
        ("use", f"{tenant} has it."),
        ("fault", "Unhealthy, Xid119"),
        ("fence", "The fault fence is set"),
        ("fence", "The command fence is set"),
        ("fault", "Xid119 has ended."),
        ("use", f"{tenant} has let go of it."),
        ("fence", "The command fence is lifted."),
        ("fence", "The fault fence is lifted."),
    ]
    assert found[2]["lines"] == [
        "4,0,1000000,-;NVRM: Xid (PCI:0000:b1:00): 119, pid=7, name=?[2Jtrain"
    ]
    files = {each: each.stat().st_mtime_ns for each in (run.agent.state_path / "history").iterdir()}
    run("sync")
    assert {each: each.stat().st_mtime_ns for each in files} == files
    assert len(run("history")["events"]) == len(found) + 1
    assert run("history", "0000:99:00.0").status == 2


@pytest.mark.parametrize(("second", "suspect"), [(TWO, "card"), (ONE, "slot")])
def test_a_swap_tells_a_bad_card_from_a_bad_slot(run, host, second, suspect):
    faults.log_xid(host, ONE, 79)
    run("sync")
    assert [each["suspect"] for each in run("history")["suspects"]] == ["undecided"]
    put(host, {ONE: 2, TWO: 1})
    run("sync")
    faults.log_xid(host, second, 79)
    run("sync")
    found = run("history", second)
    assert [each["suspect"] for each in found["suspects"]] == [suspect]
    assert sum("Unhealthy, Xid79" in each["message"] for each in found["events"]) == 2


def test_a_replacement_and_a_forgotten_card_stay_on_record(run, host):
    put(host, {ONE: 3})
    host.remove(TWO)
    run("forget", TWO)
    assert "3 has replaced the NVIDIA A100" in run("history", ONE)["events"][-1]["message"]
    assert "has left this slot" in run("history", TWO)["events"][-1]["message"]


def test_it_is_bounded_and_a_busy_card_keeps_its_faults(run, host):
    faults.log_xid(host, ONE, 48)
    run("sync")
    book = Logbook(run.agent.state_path)
    slot, log = next(iter(book.read()[0].items()))
    card, lines = log.standing, ("\N{SNOWMAN}" * 400,) * 60
    busy = [Event(1, card.address, card.card, Kind.USE, "x")] * 5000
    busy += [Event(1, card.address, card.card, "cleaning", "x", lines)] * 500
    kinds = [
        each.kind for each in book.update(slot, lambda log: events.with_events(log, busy)).events
    ]
    assert (kinds.count(Kind.USE), kinds.count(Kind.FAULT), "cleaning" in kinds) == (
        200,
        1,
        True,
    )
    assert (run.agent.state_path / f"history/{slot}.json").stat().st_size < 200_000


def test_a_spoilt_history_stops_no_fence(run):
    folder = run.agent.state_path / "history"
    for each in folder.iterdir():
        each.write_text("{")
    assert len(run("history")["warnings"]) == 2
    assert run("fence", ONE, "--reason", "fan")["fence"]
    assert "fan" in run("history", ONE)["events"][-1]["message"]
    shutil.rmtree(folder)
    folder.touch()
    assert run("fence", TWO, "--reason", "fan")["fence"]


@pytest.mark.parametrize(("version", "more"), [(1, set()), (2, {"vfio"})])
def test_each_format_opens(run, version, more):
    sample = paths.TEST_DATA / f"history-v{version}.json"
    shutil.copy(sample, run.agent.state_path / "history/old.json")
    found = [each for each in run("history")["events"] if each["slot"] == "old"]
    assert {each["kind"] for each in found} == {
        "card",
        "fault",
        "fence",
        "reset",
        "cleaning",
    } | more


def test_the_order_holds_when_the_clock_steps_back(run, monkeypatch):
    run("fence", ONE, "--reason", "fan")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now - 3600)
    run("unfence", ONE)
    found = [each["message"] for each in run("history")["events"] if each["kind"] == "fence"]
    assert found == ["The command fence is set: fan.", "The command fence is lifted."]


def test_a_replay_shows_nothing_of_this_machines_history(run, tmp_path):
    run("fence", ONE, "--reason", "a secret")
    run("capture", tmp_path / "host.tar.gz")
    assert "a secret" in json.dumps(run("show", ONE))
    for command in (["history"], ["show", ONE], ["history", ONE, "--report"]):
        assert "a secret" not in json.dumps(run("--sysroot", tmp_path / "host.tar.gz", *command))


def test_the_report_keeps_the_firmware_and_all_agree_on_the_step_once_the_card_is_off_the_bus(
    run, host
):
    host.bind(ONE, "nvidia")
    hosts.add_nameplate(host, ONE, "570.1", "92.00.19")
    run.agent.configure(health={"grace": 0})
    run("sync")
    faults.fall_off_bus(host, ONE)
    run("sync")
    assert run("history", ONE, "--report")["card"]["firmwareVersion"] == "92.00.19"
    shown = run("show", ONE)
    (finding,) = (each for each in run("doctor")["findings"] if each["code"] == "GPU_OFF_BUS")
    assert (shown["nextStep"], shown["nextStepMessage"]) == ("reboot", finding["remedy"])
