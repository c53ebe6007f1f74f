import subprocess
import time

import pytest

from lab import faults, guests

NVLINK_ERROR, TIMEOUT = -10, -5


@pytest.mark.parametrize(("model", "sizes"), [("h200", 4), ("b200", 4), ("a100", 5)])
def test_every_size_of_the_table_gets_its_own_gpus(make, model, sizes):
    bench = make(model)
    for size in (1, 2, 4, 8, 16)[:sizes]:
        got = bench.json("activate", "--size", size)
        assert (len(got["gpus"]), got["gpus"]) == (size, bench.board.gpus(got["partitionId"]))
        assert bench.board.active == {got["partitionId"]}
        bench.json("deactivate", got["partitionId"])
    assert bench.board.active == set()
    assert "Its sizes are 1, 2, 4, 8" in bench.refusal("activate", "--size", 3, status=2)
    assert "no partition 60" in bench.refusal("deactivate", 60, status=2)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("first_fit", 3), ("best_fit", 5), ("load_balanced", 3), ("topology_aware", 4)],
)
def test_the_strategies_differ(bench, strategy, expected):
    bench.board.host.write(bench.board.addresses[3], numa_node=1)
    bench.json("activate", "--partition", 14)
    assert bench.json("activate", "--size", 2, "--strategy", strategy)["partitionId"] == expected


def test_overlaps_are_refused_and_a_dry_run_changes_nothing(bench):
    assert bench.json("activate", "--size", 8, "--dry-run")["partitionId"] == 0
    assert (bench.board.changes, bench.agent.state_path.exists()) == ([], False)
    bench.json("activate", "--partition", 3)
    assert "overlaps partition 3" in bench.refusal("activate", "--size", 8)
    assert "overlaps partition 3" in bench.refusal("activate", "--partition", 1)
    assert bench.json("activate", "--partition", 3)["changes"] == []
    assert bench.board.changes == ["-a 3"]
    assert "no: it overlaps partition 3" in bench("fabric", "list").out


def test_faulty_gpus_failed_links_and_guests_take_partitions_off_offer(make):
    bench = make("a100")
    board = bench.board
    faults.fall_off_bus(board.host, board.addresses[1])
    board.set(failedLinks=[5], failedGpus=[16])
    bench.agent.set_guests(guests.domain("g", board.addresses[9], running=False))
    listed = bench.partitions()
    assert listed[11]["whyNot"] == f"{board.addresses[1]} is unhealthy"
    assert listed[23]["whyNot"] == f"{board.addresses[5]} has a failed NVLink"
    assert "the guest g, shut off, has" in listed[9]["whyNot"]
    assert [n for n, each in listed.items() if each["offered"] and each["size"] > 1] == [
        12,
        14,
        16,
        17,
    ]
    bench.refusal("activate", "--size", 4)


def test_a_missing_link_counts_where_no_failed_device_is_listed(bench):
    bench.board.set(failedLinks=[2])
    assert bench.json("activate", "--size", 4)["partitionId"] == 2
    assert "failed NVLink" in bench.refusal("activate", "--size", 4)


@pytest.mark.parametrize(
    ("fault", "status", "said", "state"),
    [
        ({"code": -22, "times": 2}, 0, "", "Active"),
        ({"code": TIMEOUT, "takesEffect": True}, 0, "", "Active"),
        ({"code": -17, "takesEffect": True}, 0, "", "Active"),
        ({"code": NVLINK_ERROR}, 1, "status 246 (an NVLink error)", "Failed"),
        ({"code": -7}, 1, "in use", "Failed"),
        ({"code": TIMEOUT, "times": 9}, 3, "gave no answer", "Failed"),
        ({"hang": True, "takesEffect": True}, 3, "gave no answer", "Active"),
    ],
)
def test_fmpms_failures(bench, fault, status, said, state):
    bench.agent.configure(fabric={"timeout": 1 if "hang" in fault else 20})
    bench.board.fail("-a", **fault)
    done = bench("fabric", "activate", "--size", 8)
    assert (done.status, said in done.err) == (status, True), done.err
    assert len(bench.board.changes) <= 3
    assert bench.partitions()[0]["state"] == state
    bench.board.set(faults=[])
    bench.json("recover")
    assert bench.partitions()[0]["state"] == state.replace("Failed", "Available")


def test_a_set_up_that_cannot_work_names_its_remedy(bench):
    bench.board.fail("-l", output="Segmentation fault")
    assert "makes no sense" in bench.refusal("list", status=2)
    bench.board.fail("-l", -3)
    assert "FABRIC_MODE=1" in bench.refusal("list", status=2)
    bench.board.set(running=False)
    assert "Start nvidia-fabricmanager" in bench.refusal("activate", "--size", 1, status=3)
    for setting, remedy in (
        ({"fmpm": "/nowhere"}, "Build NVIDIA's"),
        ({"fmpm": None}, "A sysroot is set"),
        ({"enabled": False}, "enabled = true"),
    ):
        bench.agent.configure(fabric=setting)
        assert remedy in bench.refusal("list", status=2)


def test_only_the_agents_own_idle_partitions_time_out(bench):
    board = bench.board
    for number in (3, 4, 11):
        bench.json("activate", "--partition", number)
    subprocess.run([board.program, "-a", "6"], check=True)
    bench.agent.set_guests(guests.domain("g", board.addresses[1]))
    board.host.write(board.addresses[5], enable=1)
    assert (bench("sync").status, board.active) == (0, {3, 4, 6, 11})
    bench.agent.configure(fabric={"idle_timeout": 0.1}, libvirt={"uri": "test:///nowhere"})
    time.sleep(0.1)
    bench("sync")
    assert board.active == {3, 4, 6, 11}
    assert "--force" in bench.refusal("deactivate", 4, status=3)
    bench.agent.set_guests(guests.domain("g", board.addresses[1]))
    bench("sync")
    assert board.active == {3, 6, 11}
    assert "in use by the guest g" in bench.refusal("deactivate", 3)
    assert f"has {board.addresses[5]} open" in bench.refusal("deactivate", 11)
    bench.json("deactivate", 3, "--force")
    assert "runs without an active partition" in bench("sync").err
    assert board.active == {6, 11}


def test_a_host_that_leaves_gives_its_partitions_up(bench):
    bench.json("activate", "--size", 4)
    assert "deactivate partition 1" in bench("decommission").out
    assert bench.board.active == set()
    assert "decommissioned" in bench.refusal("activate", "--size", 4)


def test_two_guests_in_one_partition_are_reported(bench):
    bench.json("activate", "--partition", 3)
    bench.agent.set_guests(bench.guest("a", 7), bench.guest("b", 9))
    assert "joins the GPUs of the guest a and the guest b" in bench.json("list")["warnings"][0]


def test_a_failing_question_about_links_is_only_a_warning(bench):
    bench.board.fail("--get-nvlink-failed-devices", -2)
    assert "Failed links may go unseen" in bench.json("activate", "--size", 8)["warnings"][0]
    assert bench.board.changes == ["-a 0"]


@pytest.mark.parametrize("command", ["clean", "reset"])
def test_no_gpu_of_an_active_partition_is_reset(bench, command):
    gpu = bench.json("activate", "--partition", 3)["gpus"][0]
    bench.board.host.write(gpu, reset="", reset_method="flr")
    assert "fabric deactivate 3" in bench(command, gpu).err
    bench.json("deactivate", 3)
    assert bench(command, gpu).status == 0
