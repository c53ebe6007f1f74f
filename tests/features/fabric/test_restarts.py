import json
import re
import shlex
import shutil
import subprocess

import pytest

from lab import faults, guests, paths
from lab.node.stand_in import StandInKubelet
from node_agent.features.fabric.state import FabricFiles


@pytest.mark.parametrize("code", [-8, -4, -3, -22])
def test_a_restarted_fabric_manager_gets_the_list_even_an_empty_one(bench, code):
    bench.board.set(codeWhileWaiting=code)
    bench.board.restart()
    assert bench.json("recover", "--dry-run")["changes"][0]["subject"] == "no partition"
    assert bench.board.changes == []
    assert bench.json("recover")["active"] == []
    bench.json("activate", "--partition", 5)
    bench.hook("prepare", bench.guest("g", 1))
    bench.agent.configure(libvirt={"uri": "test:///nowhere"})
    bench.board.restart()
    assert bench.json("recover")["active"] == [1, 5]
    assert bench.board.changes == [
        "--set-activated-list",
        "-a 5",
        "-a 1",
        "--set-activated-list 1,5",
    ]


def test_a_lost_ledger_is_rebuilt_from_the_guests_or_no_list_is_sent(bench, tmp_path):
    board, ledger = bench.board, bench.agent.state_path / "fabric.json"
    table = subprocess.run([board.program, "-l"], capture_output=True).stdout
    running = (bench.guest("a", 2), bench.guest("b", 4), bench.guest("off", 3, running=False))
    bench.partitions()
    board.restart()
    ledger.write_text("{")
    bench.agent.configure(libvirt={"uri": "test:///nowhere"})
    assert "who holds the GPUs is unknown" in bench.refusal("recover")
    bench.agent.set_guests(guests.domain("odd", board.addresses[1], board.addresses[2]))
    assert "the guest odd has" in bench.refusal("recover")
    bench.agent.set_guests(*running)
    board.host.write(board.addresses[1], enable=1)
    assert "an unknown process has" in bench.refusal("recover")
    board.host.write(board.addresses[1], enable=0)
    assert board.changes == []
    recovered = bench.json("recover")
    assert (recovered["active"], "set aside" in recovered["warnings"][0]) == ([2, 4], True)

    bench.lose_state()
    board.restart()
    assert "no known module ids or partition table" in bench.refusal("recover")
    (tmp_path / "table.json").write_bytes(table)
    bench.agent.configure(fabric={"table_file": tmp_path / "table.json"})
    assert bench.json("recover")["active"] == [2, 4]
    assert bench.partitions()[2]["holder"]["name"] == "a"


@pytest.mark.parametrize("old_fmpm", [False, True])
def test_a_partition_in_use_that_fabric_manager_has_lost_is_activated_again(bench, old_fmpm):
    bench.hook("prepare", bench.guest("g", 1))
    bench.json("activate", "--partition", 2)
    bench.agent.set_guests(bench.guest("g", 1))
    bench.board.set(emptiesLists=old_fmpm)
    bench.board.restart(waits=old_fmpm)
    assert ("sends every list empty" in bench("sync").err) == old_fmpm
    assert bench.board.active == {1}


@pytest.mark.parametrize("restart_mode", [False, True])
def test_a_reboot_voids_the_claims(bench, restart_mode):
    bench.hook("prepare", bench.guest("before", 1))
    faults.boot(bench.board.host)
    bench.board.restart(waits=restart_mode)
    assert bench.hook("prepare", bench.guest("after", 0)).status == 0
    lists = ["--set-activated-list"] if restart_mode else []
    assert bench.board.changes == ["-a 1", *lists, "-a 0"]


def test_a_pod_from_before_a_reboot_is_not_said_to_have_an_active_partition(bench, tmp_path):
    bench.json("activate", "--partition", 1)
    faults.boot(bench.board.host)
    bench.board.restart()
    with StandInKubelet(tmp_path / "kubelet") as kubelet:
        bench.agent.configure(kubelet=kubelet.settings | {"plugins": "fabric"})
        kubelet.pods["survivor"] = "nvidia.com/gpu-h200-4x", ["partition-1"]
        bench("sync")
    assert bench.board.changes == ["-a 1", "--set-activated-list"]


def test_the_manuals_drop_in_sets_restart_mode_only_for_a_restart(tmp_path):
    manual = (paths.PROJECT / "docs/reference/fabric.md").read_text()
    (state_name,) = re.findall(r"`STATE_FILE_NAME=(/run/\S+)`", manual)
    assert f" STATE={state_name}\n" in manual
    config, state = tmp_path / "fabricmanager.cfg", tmp_path / "state"
    (line,) = re.findall(r"^ExecStartPre=(.*)", manual, re.M)
    # These are the expansions that systemd makes.
    line = line.replace("${CONFIG}", str(config)).replace("${STATE}", str(state)).replace("$$", "$")
    config.write_text("FABRIC_MODE=1\nFABRIC_MODE_RESTART=1\n")
    for mode in (0, 1):
        subprocess.run(shlex.split(line), check=True)
        assert config.read_text() == f"FABRIC_MODE=1\nFABRIC_MODE_RESTART={mode}\n"
        state.write_text("saved")


def test_an_fmpm_that_cannot_start_is_not_taken_for_a_restart(bench, tmp_path):
    program, library = tmp_path / "fmpm", tmp_path / "libnvfm.so.1"
    (tmp_path / "library.c").write_text("int fmLibInit(void) { return 0; }")
    (tmp_path / "main.c").write_text("int fmLibInit(void); int main(void) { return fmLibInit(); }")
    for arguments in (
        ("-shared", f"-Wl,-soname,{library.name}", "-o", library, "library.c"),
        ("-o", program, "main.c", library),
    ):
        subprocess.run(("cc", *arguments), cwd=tmp_path, check=True)
    bench.agent.configure(fabric={"fmpm": program})
    # Without the library's folder on the path, the loader fails as it does for the real fmpm.
    error = bench.refusal("recover", status=2)
    assert re.search(r"the library libnvfm\.so\.\S+ is missing.*LD_LIBRARY_PATH\.$", error)
    program.write_text(f"#!/bin/sh\nexec {tmp_path}/moved\n")
    error = bench.refusal("recover", status=2)
    assert (f"{tmp_path}/moved" in error, "active list" in error) == (True, False)


def test_format_1_opens_whole(tmp_path):
    stored = FabricFiles(str(shutil.copytree(paths.PROJECT / "tests/data", tmp_path / "old")))
    for name in ("fabric", "fabric-board"):
        (tmp_path / f"old/{name}-v1.json").rename(tmp_path / f"old/{name}.json")
    written = FabricFiles(str(tmp_path), writes=True)
    written.save_ledger(stored.ledger())
    written.save_board(stored.board())
    for name in ("fabric.json", "fabric-board.json"):
        old, new = (json.loads((each / name).read_text()) for each in (tmp_path / "old", tmp_path))
        assert new == old


@pytest.mark.parametrize("seen_before", [True, False])
def test_a_failed_gpu_does_not_cost_the_others_their_nvlink(make, seen_before):
    bench = make("a100")
    bench.agent.set_guests(bench.guest("a", 11), bench.guest("b", 2))
    bench.json("recover")
    bench.board.set(failedGpus=[1])
    faults.fall_off_bus(bench.board.host, bench.board.addresses[1])
    if seen_before:
        bench.json("recover")
    bench.board.restart()
    assert bench.json("recover")["active"] == [2]
    assert bench.partitions()[11]["holder"]["name"] == "a"


def test_a_ledger_that_an_open_gpu_contradicts_proves_nothing(bench):
    bench.partitions()
    bench.board.host.write(bench.board.addresses[5], enable=1)
    bench.board.restart()
    assert "an unknown process has" in bench.hook("prepare", bench.guest("g", 1)).err
    assert bench.board.changes == []


def test_what_was_forced_off_stays_off_and_an_unread_boot_id_is_no_reboot(bench):
    bench.agent.set_guests(bench.guest("g", 3))
    for number in (3, 4):
        bench.json("activate", "--partition", number)
    bench.json("deactivate", 3, "--force")
    (bench.board.host.root / "proc/sys/kernel/random/boot_id").unlink()
    bench.board.restart()
    bench("sync")
    assert bench.board.changes[-1] == "--set-activated-list 4"
