"""The fabric in the running service, and among other processes."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import agent as node_agent
from lab import guests
from lab.fabric.boards import Hgx
from lab.promtool import promtool
from lab.waiting import until

PARTITIONS = "/v1/fabric/partitions"


@pytest.fixture
def board(host, tmp_path):
    return Hgx(host, tmp_path / "board")


@pytest.fixture
def service(cloud, board, name, tmp_path):
    agent = cloud.enrol(tmp_path / "agent", name, board.host.root)
    agent.configure(fabric=board.settings | {"interval": 0.3}, placement={"enabled": False})
    agent.set_guests(guests.domain("g", *board.gpus(2)))
    return agent


@pytest.mark.slow
def test_the_service_tends_the_partitions(cloud, board, service, name):
    def published(number):
        status = cloud.kubernetes.hypervisor(name).get("status", {}).get("gpu", {})
        return next((p for p in status.get("partitions", ()) if p["partitionId"] == number), {})

    def condition():
        return cloud.conditions(name).get("GPUFabricReady", {}).get("reason")

    call = service.api.call
    service.configure(fabric={"table_file": board.program.with_name("table.json")})
    with board.program.with_name("table.json").open("w") as saved:
        subprocess.run([board.program, "-l"], stdout=saved, check=True)
    board.restart()
    with service.running():
        until(lambda: published(2).get("holder", {}).get("name") == "g")
        assert board.changes == ["--set-activated-list 2"]
        assert call("POST", PARTITIONS, {"size": 2}).json["gpus"] == board.gpus(3)
        for method, path, body, status, reason in (
            ("POST", "", {"size": 4}, 409, "NoPartitionFree"),
            ("POST", "", {"size": 3}, 400, "BadSize"),
            ("POST", "", {"size": "4"}, 400, "BadField"),
            ("DELETE", "/2", None, 409, "PartitionInUse"),
            ("PUT", "/x", None, 404, "NoSuchPartition"),
        ):
            answer = call(method, PARTITIONS + path, body)
            assert (answer.status, answer.json["reason"]) == (status, reason)

        board.set(running=False)
        until(lambda: condition() == "FabricManagerUnreachable")
        assert (published(3)["state"], published(4)["offered"]) == ("Active", False)
        board.restart()
        until(lambda: board.active == {2, 3})

        board.fail("-a", -10)
        assert call("PUT", PARTITIONS + "/4").status == 409
        until(lambda: condition() == "PartitionFailed")
        until(lambda: condition() == "Ready")
        assert board.changes[-3:] == ["-a 4", "-a 4", "-d 4"]

        service.configure(fabric={"idle_timeout": 0.5})
        service.hang_up()
        until(lambda: published(3)["state"] == "Available")
        assert call("POST", "/v1/fabric/recover").json["active"] == [2]
        assert call("GET", PARTITIONS).json["partitions"][2] == published(2)

        metric = service.api.metric
        counted = "fabric_partition_operations_total"
        assert metric(counted, operation="activate", size="2", status="failure") == 1
        assert metric("fabric_allocation_duration_seconds_count", size="2") == 2
        assert metric("fabric_devices", state="Allocated") == 4
        assert metric("fabric_partitions_offered", size="2") == 2
        text = call("GET", "/metrics").text

        def polls():
            return metric("fabric_fmpm_duration_seconds_count", flag="-l", status="success")

        ledger, before = service.state_path / "fabric.json", polls()
        writes = cloud.writes(), ledger.stat().st_mtime_ns
        until(lambda: polls() > before + 3)
        assert (cloud.writes(), ledger.stat().st_mtime_ns) == writes
    assert "Traceback" not in service.log()
    assert service.json("sync")["changes"] == []
    promtool("check", "metrics", stdin=text)
    used = set(re.findall(r"node_agent_fabric_\w+", node_agent.output("generate", "alerts")))
    assert used
    assert used <= set(re.findall(r"^node_agent_\w+", text, re.MULTILINE))


def test_threads_and_processes_never_get_overlapping_partitions(board, service):
    def by_command(size):
        done = service.command("fabric", "activate", "--size", size, "--format", "json")
        return json.loads(done.stdout)["gpus"] if done.returncode == 0 else []

    def by_api(size):
        return service.api.call("POST", PARTITIONS, {"size": size}).json.get("gpus", [])

    service.set_guests()
    with service.running(), ThreadPoolExecutor(8) as pool:
        until(lambda: service.api.call("GET", "/readyz").status == 200)
        commands = [pool.submit(by_command, size) for size in (2, 2, 1, 1)]
        until(lambda: board.active)
        given = [*pool.map(by_api, (4, 2, 2, 1)), *(each.result() for each in commands)]
    gpus = [gpu for each in given for gpu in each]
    assert len(gpus) == len(set(gpus)) >= 7
    # Fabric Manager never had to refuse one.
    assert len(board.changes) == len(board.active) == len([each for each in given if each])


def test_the_hook_goes_through_the_service_when_it_runs(board, service, tmp_path_factory):
    service.configure(api={"socket": tmp_path_factory.mktemp("s") / "api.sock"})
    script = service.json("generate", "hook")["text"]

    def hook(operation, partition):
        command = ("sh", "-c", script, "hook", "-name", operation, "begin", "-")
        xml = guests.domain(f"on-{partition}", *board.gpus(partition))
        return subprocess.run(command, input=xml, text=True, capture_output=True)

    assert "activate partition 3" in hook("prepare", 3).stderr
    with service.running():
        until(lambda: "Fabric Manager has 15" in service.log())
        assert (hook("prepare", 4).returncode, board.active) == (0, {3, 4})
        refused = hook("prepare", 1)
        assert (refused.returncode, "overlaps partition 3" in refused.stderr) == (1, True)
        assert (hook("stopped", 3).stdout, board.active) == ("", {4})
    assert "deactivate partition 3" in service.log()
