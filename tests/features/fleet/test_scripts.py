"""The `openstack` commands of a plan, run by a real shell with a client that only records them."""

import json

import pytest

from lab import fleets
from lab.manual import Desk

ODD = "-b'; touch owned; $(touch owned) #"


@pytest.fixture
def desk(tmp_path):
    made = Desk(tmp_path / "desk", {}, {})
    # It lists whatever is in the file `left`.
    record = """shift 2; printf '%s|' "$@" >>calls; echo >>calls"""
    made.add_program("openstack", f'{record}; [ "$2" != list ] || cat left')
    (made.folder / "left").touch()
    return made


@pytest.fixture
def script(cli, desk):
    def write(hosts, *arguments, status=0):
        (desk.folder / "fleet.json").write_text(json.dumps(hosts))
        done = cli(*arguments, "--fleet", desk.folder / "fleet.json", "--commands")
        assert (done.status, (desk.folder / "calls").exists()) == (status, False), done.err
        (desk.folder / "plan.sh").write_text(done.out)

    return write


def calls(desk):
    return [line.split("|")[:-1] for line in (desk.folder / "calls").read_text().splitlines()]


def test_a_drain_keeps_outside_text_as_text(desk, script):
    guests = [fleets.guest("$(touch owned)", "whole"), fleets.guest("plain")]
    hosts = [fleets.hypervisor("a", guests=guests), fleets.hypervisor(ODD, [fleets.whole_card()])]
    script(hosts, "preflight", "--host", "a")
    desk.run("sh plan.sh")
    disabling, *moves, checking = calls(desk)
    assert (disabling[3], disabling[-2:], checking[:2]) == (
        "--disable",
        ["a", "nova-compute"],
        ["server", "list"],
    )
    assert sorted(moves) == [
        ["server", "migrate", f"--host={ODD}", "--wait", "--", "id-$(touch owned)"],
        ["server", "migrate", "--live-migration", f"--host={ODD}", "--wait", "--", "id-plain"],
        ["server", "migration", "confirm", "--", "id-$(touch owned)"],
    ]
    assert not (desk.folder / "owned").exists()


def test_a_drain_that_cannot_be_finished_is_not_begun(desk, script):
    script([fleets.busy_host("a", 1, [1])], "preflight", "--host", "a", status=1)
    assert (desk.attempt("sh plan.sh").returncode, (desk.folder / "calls").exists()) == (1, False)


def test_a_rollout_goes_on_only_when_a_wave_is_empty_and_a_person_says_so(desk, script):
    script([fleets.busy_host(name, 2, [1]) for name in ("a", ODD)], "rollout")

    def steps(stdin):
        status = desk.attempt("rm -f calls; sh plan.sh", stdin).returncode
        return bool(status), [call[3] for call in calls(desk) if call[0] == "compute"]

    assert steps("\n\n") == (False, ["--disable", "--enable"] * 2)
    assert steps("") == (True, ["--disable"])
    (desk.folder / "left").write_text("id-a-0\n")
    assert steps("\n\n") == (True, ["--disable"])
    assert not (desk.folder / "owned").exists()
