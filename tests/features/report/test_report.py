"""`report`, case by case. tests/system holds its counts to Nova's scheduler."""

import csv
import io
import json
import random
import time

import pytest

from lab import faults, fleets, hosts
from lab.agent import Agent, settings_of
from node_agent.features.fleet.policy.request import Flavor
from node_agent.features.report import report
from node_agent.objects.source import Objects, Saved

ONE, TWO = "0000:b1:00.0", "0000:ca:00.0"
SMALL = ("small", Flavor({"resources:CUSTOM_SMALL": "1"}, 2, 1024, 10))
PAIR = ("pair", Flavor({"pci_passthrough:alias": "a100:2"}, 2, 1024))


def vgpus(free, kind="SMALL", **fields):
    card = fleets.vgpu_card({kind: free}, **fields)
    card["slots"][0]["resourceClass"] = f"CUSTOM_{kind}"
    return card


def host_with(name, cards, guests=(), **room):
    document = fleets.hypervisor(name, cards, guests)
    mobility = document["status"]["gpu"]["mobility"]
    mobility["aliases"] = [{"name": "a100", "vendor": "10de", "product": "20f1"}]
    room = {"VCPU": 64, "MEMORY_MB": 65536} | room
    mobility["room"] = {kind: {"free": free, "maxUnit": 1 << 20} for kind, free in room.items()}
    return document


@pytest.fixture
def build(tmp_path):
    def run(documents, *flavors):
        (tmp_path / "fleet.json").write_text(json.dumps(documents))
        objects = Objects(settings_of("/dev/null"), Saved(str(tmp_path / "fleet.json")))
        return report.build(objects, 0, flavors, {})

    return run


def test_a_flavor_is_counted_as_often_as_it_can_be_booted_one_by_one(build):
    for seed in range(40):
        chance = random.Random(seed)
        documents, expected = [], {"pair": 0, "small": 0}
        for number in range(4):
            slots = [chance.randint(0, 4) for _ in range(chance.randint(0, 3))]
            whole = [chance.randint(0, 1) for _ in range(chance.randint(0, 5))]
            vcpus, disk = chance.randint(0, 12), chance.randint(0, 60)
            cards = [*map(vgpus, slots), *map(fleets.whole_card, whole), vgpus(4, fenced=True)]
            documents.append(host_with(f"h{number}", cards, VCPU=vcpus, DISK_GB=disk))
            expected["small"] += min(sum(slots), vcpus // 2, disk // 10)
            expected["pair"] += min(sum(whole) // 2, vcpus // 2)
        assert {row.name: row.free for row in build(documents, SMALL, PAIR).flavors} == expected, (
            seed
        )


def test_each_stranded_card_has_its_reason(build):
    unoffered = {"id": fleets.A100, "model": "NVIDIA A100 40GB"}
    documents = [
        host_with("sells", [vgpus(2), vgpus(0, held=True)]),
        host_with("fenced", [vgpus(4, fenced=True, fencedBy=["fault"])]),
        host_with("unoffered", [unoffered]),
        host_with("no flavor", [vgpus(2, "LARGE")]),
        host_with("too few", [fleets.whole_card()]),
        host_with("no vCPUs", [vgpus(2)], VCPU=1),
        host_with("no memory", [vgpus(2, held=True)], MEMORY_MB=1000),
        host_with("no disk", [vgpus(2)], DISK_GB=9),
        host_with("unavailable", [vgpus(2)]) | {"spec": {"maintenance": "manual"}},
    ]
    result = build(documents, SMALL, PAIR)
    assert [row.reason for row in result.stranded] == [row.host for row in result.stranded]
    assert (len(result.stranded), [(row.free, row.hosts) for row in result.flavors]) == (
        8,
        [(0, 0), (2, 1)],
    )


def test_only_gpu_flavors_are_listed_and_a_wrong_one_costs_no_other(build):
    result = build(
        [host_with("a", [vgpus(1)])],
        SMALL,
        ("plain", Flavor({}, 1, 512)),
        ("metal", Flavor({"resources:CUSTOM_BAREMETAL": "1"})),
        ("unserved", Flavor({"resources:VGPU": "1"})),
        ("pinned", Flavor({**SMALL[1].properties, "hw:cpu_policy": "dedicated"}, 2)),
        ("wrong", Flavor({"resources:VGPU": "many"})),
    )
    assert {row.name: row.free for row in result.flavors} == {
        "pinned": 0,
        "small": 1,
        "unserved": 0,
    }
    assert "The flavor wrong is left out" in result.notes[0]


def test_projects_are_counted_by_device_and_the_csv_runs_no_formula(cli, tmp_path):
    evil = '=HYPERLINK("http://x","a,b")'
    guests = [
        fleets.guest("a", "whole", "whole") | {"projectId": "p1"},
        fleets.guest("b", "whole", running=False) | {"projectId": "p1"},
        fleets.guest("c", "SMALL") | {"projectId": evil},
        fleets.guest("d", "SMALL"),
        fleets.guest("no gpu") | {"projectId": "p2"},
    ]
    (tmp_path / "fleet.json").write_text(
        json.dumps([host_with("@hv", [vgpus(1, fenced=True)], guests)])
    )
    command = ("--config-file", "/dev/null", "report", "--fleet", tmp_path / "fleet.json")
    rows = json.loads(cli(*command, "--format", "json").out)["projects"]
    assert [(row["id"], row["type"], row["running"], row["stopped"]) for row in rows] == [
        (None, "SMALL", 1, 0),
        (evil, "SMALL", 1, 0),
        ("p1", "A100 40GB", 2, 1),
    ]
    table = list(csv.DictReader(io.StringIO(cli(*command, "--format", "csv").out)))
    assert [row["id"] for row in table if row["section"] == "projects"] == ["", f"'{evil}", "p1"]
    assert [row["host"] for row in table if row["section"] == "stranded"] == ["'@hv"]
    assert "SHUT OFF" in cli(*command).out
    assert cli("fleet", "--format", "csv").status == 2


def test_faults_are_counted_since_a_time_and_a_repeat_is_named(cli, tmp_path, monkeypatch):
    host = hosts.mixed_server(tmp_path / "host")
    faults.boot(host)
    agent = Agent(tmp_path / "agent", "hv", host.root, None, None)
    agent.configure(health={"grace": 0}, placement={"owner": "agent"})
    agent.set_guests()
    now = time.time()

    def fail(address, days_ago):
        with monkeypatch.context() as patched:
            patched.setattr(time, "time", lambda: now - days_ago * 86400)
            faults.log_xid(host, address, 48)
            cli("--config-file", agent.config, "sync")
            cli("--config-file", agent.config, "unfence", address, "--clear-faults")

    fail(TWO, days_ago=20)
    fail(ONE, days_ago=3)
    fail(ONE, days_ago=2)
    (tmp_path / "hv.json").write_text(cli("--config-file", agent.config, "status").out)

    def since(text):
        result = json.loads(
            cli("report", "--fleet", tmp_path, "--since", text, "--format", "json").out
        )
        models = {row["model"]: (row["cards"], row["faults"]) for row in result["models"]}
        assert models["NVIDIA A2"] == (1, 0)
        return models["NVIDIA A100 40GB"], [
            (row["pciAddress"], row["faults"]) for row in result["repeats"]
        ]

    assert since("4w") == ((2, 2), [(ONE, 2)])
    assert since("7d") == ((2, 1), [(ONE, 2)])
    assert since("60h") == ((2, 1), [])
    assert since("1d") == ((2, 0), [])
    assert cli("report", "--since", "soon").status == 2


def test_without_novas_flavors_no_size_is_guessed(cli, mixed, tmp_path):
    (tmp_path / "nova.conf").write_text(
        cli("generate", "nova-conf", "--sysroot", mixed.root, "--passthrough", ONE).out
    )
    agent = Agent(tmp_path / "agent", "hv", mixed.root, None, None)
    agent.configure(nova={"config_files": tmp_path / "nova.conf"})
    agent.set_guests()
    document = json.loads(cli("--config-file", agent.config, "status").out)
    document["status"]["gpu"]["mobility"]["room"] = {"VCPU": {"free": 2, "maxUnit": 2}}
    (tmp_path / "hv.json").write_text(json.dumps(document))
    result = json.loads(cli("report", "--fleet", tmp_path, "--format", "json").out)
    assert [row["free"] for row in result["flavors"] if "dedicated" in row["name"]] == [1]
    assert "by their GPUs alone" in result["notes"][0]
