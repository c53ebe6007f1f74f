"""The fabric's commands and libvirt's hook, against the stand-in fmpm."""

import gzip
import io
import json
import shutil
import subprocess
import time

import pytest

from lab import faults, guests, hosts, paths
from lab.agent import Agent
from lab.fabric.boards import Hgx
from node_agent.state.fabric import FabricFiles

NVLINK_ERROR, TIMEOUT = -10, -5


class Bench:
    def __init__(self, cli, monkeypatch, host, folder, model="h200", ids=""):
        self.board = Hgx(host, folder / "board", model, ids)
        self.agent = Agent(folder / "agent", "hv", host.root, None, None)
        self.agent.configure(fabric=self.board.settings)
        self.agent.set_guests()
        self._cli, self._monkeypatch = cli, monkeypatch
        faults.boot(host)

    def __call__(self, *arguments):
        return self._cli("--config-file", self.agent.config, *arguments)

    def json(self, *arguments):
        done = self("fabric", *arguments, "--format", "json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    def refusal(self, *arguments, status=1):
        done = self("fabric", *arguments)
        assert done.status == status, done
        return done.err

    def partitions(self):
        return {each["partitionId"]: each for each in self.json("list")["partitions"]}

    def guest(self, name, partition, running=True):
        return guests.domain(name, *self.board.gpus(partition), running=running)

    def hook(self, operation, domain):
        self._monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(domain.encode())))
        done = self("fabric", "hook", "guest", operation, "begin", "-")
        assert done.out == ""
        return done

    def lose_state(self):
        shutil.rmtree(self.agent.state_path)


@pytest.fixture
def make(cli, monkeypatch, host, tmp_path):
    return lambda *arguments: Bench(cli, monkeypatch, host, tmp_path, *arguments)


@pytest.fixture
def bench(make):
    return make()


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


@pytest.mark.parametrize(("model", "ids"), [("h200", "10de:2330"), ("b200", "")])
def test_module_ids_come_from_saved_nvidia_smi_output_and_are_remembered(
    shared, make, tmp_path, model, ids
):
    bench, saved = make(model, ids), tmp_path / "smi.xml"
    packed = shared / f"samples/nvidia-smi-xml/qx-{'h100' if ids else 'b200'}.xml.gz"
    text = gzip.decompress(packed.read_bytes()).decode()
    bench.agent.configure(fabric={"module_map": None, "nvidia_smi_file": saved})
    pasted = f"$ nvidia-smi -q -x\n{text}$".replace("\n", "\r\n").encode("utf-16")
    for content in (packed.read_bytes(), pasted):
        saved.write_bytes(content)
        assert bench.partitions()[3]["gpus"] == bench.board.gpus(3)
        bench.lose_state()
    bench.partitions()
    saved.unlink()
    assert bench.json("activate", "--partition", 4)["gpus"] == bench.board.gpus(4)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda ids: {}, "it has no module id"),
        (lambda ids: list(ids), "not of the form"),
        (lambda ids: ids | {"0000:53:00.0": 1}, "2 GPUs have the module id 1"),
        (lambda ids: ids | {"53:00.0": 1}, "two module ids"),
        (lambda ids: ids | {"0000:53:00.0": True}, "True for a module id"),
        (lambda ids: {a: n - 1 for a, n in ids.items()}, "no partition has the module 0"),
        (
            lambda ids: {a.replace("53", "54"): n for a, n in ids.items()},
            "no NVIDIA GPU at 0000:54",
        ),
    ],
)
def test_a_wrong_map_is_refused(bench, spoil, cause):
    path = bench.board.module_map
    path.write_text(json.dumps(spoil(json.loads(path.read_text()))))
    assert cause in bench.refusal("activate", "--size", 2, status=2)
    assert bench.board.changes == []


def test_module_ids_are_never_guessed(bench):
    board = bench.board
    ids = json.loads(board.module_map.read_text())
    del ids[board.addresses[1]]
    board.module_map.write_text(json.dumps(ids))
    assert bench.json("activate", "--size", 4)["partitionId"] == 2
    assert "no address is known for module 1" in bench.refusal("activate", "--size", 4)
    assert "module id of" in bench.hook("prepare", bench.guest("g", 3)).err
    # The firmware has numbered the buses anew.
    bench.agent.configure(fabric={"module_map": None})
    board.host.remove(board.addresses[2])
    board.host.add("0000:cb:00.0", board.model.ids, driver="vfio-pci")
    assert "remembered module ids do not fit" in bench.refusal("list", status=2)


def test_a_map_that_contradicts_fabric_manager_is_refused(make):
    bench = make("a100")
    in_order = {a: n for n, a in enumerate(sorted(bench.board.addresses.values()), 1)}
    bench.board.module_map.write_text(json.dumps(in_order))
    bench.agent.configure(fabric={"module_map": bench.board.module_map})
    assert "Fabric Manager has module" in bench.refusal("activate", "--size", 2, status=2)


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
        ({"fmpm": None}, "nothing to do with a sysroot"),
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


def test_a_reboot_voids_the_claims(bench):
    bench.hook("prepare", bench.guest("before", 1))
    faults.boot(bench.board.host)
    bench.board.restart()
    assert bench.hook("prepare", bench.guest("after", 0)).status == 0
    assert bench.board.changes == ["-a 1", "--set-activated-list", "-a 0"]


def test_the_hook_serves_a_guest_and_protects_it_from_others(bench):
    board, mine = bench.board, bench.guest("mine", 1)
    bench.agent.configure(libvirt={"uri": "test:///nowhere"})
    assert [bench.hook("prepare", mine).status for _ in range(2)] == [0, 0]
    odd = guests.domain("odd", board.addresses[5], board.addresses[6])
    for other, cause in (
        (bench.guest("twin", 1), "in use by the guest mine"),
        (bench.guest("part", 3), "overlaps partition 1"),
        (
            odd,
            f"no NVLink. The nearest of that size: {','.join(board.gpus(5))}",
        ),
    ):
        refused = bench.hook("prepare", other)
        assert (refused.status, cause in refused.err) == (1, True), refused.err
        assert bench.hook("release", other).status == 0
    assert board.changes == ["-a 1"]
    board.set(running=False)
    assert bench.hook("stopped", mine).status == 3
    board.restart()
    bench.json("recover")
    assert board.changes[-1] == "--set-activated-list"


def test_the_hook_releases_after_a_lost_state_and_leaves_what_others_activated(bench):
    subprocess.run([bench.board.program, "-a", "1"], check=True)
    assert bench.hook("release", bench.guest("g", 1)).status == 0
    subprocess.run([bench.board.program, "-a", "2"], check=True)
    for operation in ("prepare", "release"):
        assert bench.hook(operation, bench.guest("g", 2)).status == 0
    assert bench.board.active == {2}


def test_the_hook_leaves_other_guests_alone(bench):
    hosts.add_t4(bench.board.host, "0000:3b:00.0")
    bench.partitions()
    bench.board.set(running=False, calls=[])
    others = [guests.domain("g", *each) for each in ((), ["0000:3b:00.0"], [hosts.MDEV])]
    assert {bench.hook("prepare", each).status for each in others} == {0}
    assert bench.hook("reconnect", bench.guest("g", 1)).status == 0
    bench.agent.config.write_text("broken")
    assert bench.hook("prepare", guests.domain("g", "0000:fe:00.0")).status == 0
    with bench.board.state() as state:
        assert state["calls"] == []


def test_a_board_is_laid_out_as_fixed_partitions(make):
    bench = make("a100")

    def classes(*choice):
        done = bench("generate", "nova-conf", *choice)
        assert done.status == 0, done.err
        lines = (line for line in done.out.splitlines() if line.startswith("device_spec"))
        found = {}
        for spec in (json.loads(line.partition("=")[2]) for line in lines):
            found.setdefault(spec.get("resource_class"), []).append(spec["address"])
        return found

    expected = {"8X_P3": 3, "4X_P8": 8, "2X_P17": 17, "1X_P33": 33, "1X_P34": 34}
    assert classes("--partition", ",".join(bench.board.gpus(3)), "--partitions", "1+4+1+2") == {
        f"CUSTOM_NVIDIA_A100_80GB_{name}": bench.board.gpus(n) for name, n in expected.items()
    }
    odd = f"{bench.board.addresses[2]},{bench.board.addresses[3]}"
    for choice, status, cause in (
        (("--partition", odd), 1, "(module 2, 3) is no NVSwitch partition"),
        (("--partitions", "4+3"), 1, "3 GPUs are no NVSwitch partition"),
        (("--partitions", "8+8+1"), 1, "does not fit"),
        (
            ("--partition", "19", "--partition", "23", "--partition", "27", "--partitions", "8"),
            1,
            "not fit",
        ),
        (("--partition", "1", "--partition", "3"), 1, "share a GPU"),
        (("--partitions", "four"), 2, "4+2+1+1"),
    ):
        done = bench("generate", "flavors", *choice)
        assert (done.status, cause in done.err) == (status, True), done.err
    bench.partitions()
    bench.board.set(running=False)
    assert len(classes("--partitions", "8+8")) == 2
    loose = bench("generate", "flavors", "--passthrough", "all")
    assert ("gpu.multi" in loose.out, "one to a guest" in loose.err) == (False, True)


def test_a_host_that_leaves_gives_its_partitions_up(bench):
    bench.json("activate", "--size", 4)
    assert "deactivate partition 1" in bench("decommission").out
    assert bench.board.active == set()
    assert "decommissioned" in bench.refusal("activate", "--size", 4)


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
