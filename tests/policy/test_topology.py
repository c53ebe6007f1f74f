import itertools
import json
import random
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lab import faults, guests, hosts, meshes
from node_agent.host import topo_matrix
from node_agent.policy.topology.picker import LARGEST_MESH, pick

GPUS = [f"0000:{bus}:00.0" for bus in ("13", "14", "17", "21", "31", "81")]


@pytest.fixture
def topology(cli):
    def run(sysroot, *arguments, status=0):
        done = cli(
            "topology",
            "--sysroot",
            sysroot if isinstance(sysroot, Path) else sysroot.root,
            "--format",
            "json",
            *arguments,
        )
        assert done.status == status, done.err
        return json.loads(done.out) if done.out else done.err

    return run


@pytest.fixture
def switched(host):
    return hosts.add_switched_cards(host)


def test_each_kind_of_link_and_the_cliques(switched, topology):
    found = topology(switched)
    assert found["gpus"] == GPUS
    assert found["links"][0] == ["X", "PIX", "PXB", "PHB", "NODE", "SYS"]
    assert found["cliques"] == [0, 0, 0, 0, 0, 1]


def test_unknown_numa_nodes_are_not_the_same_one(host, topology):
    for address in GPUS[:2]:
        host.add(address, "10de:20f1", numa=-1)
    assert topology(host)["links"][0] == ["X", "SYS"]


def test_recordings_give_what_nvidia_smi_printed(shared, topology):
    expected = json.loads((shared / "hosts/esc8000-4x-rtx6000.expected.json").read_text())
    assert topology(shared / "hosts/esc8000-4x-rtx6000.tar.gz")["links"] == expected["links"]
    dgx2 = topology(shared / "hosts/dgx2-16x-v100.tar.gz")["links"]
    assert dgx2[0] == ["X", "PIX", "PXB", "PXB", *["NODE"] * 4, *["SYS"] * 8]


def test_every_saved_matrix_parses_and_nvlinks_win(shared, topology):
    for path in (shared / "samples/topo-m").iterdir():
        assert len(topo_matrix.read(str(path)).cells) == int(path.name.partition("x")[0]), path
    mesh, host = shared / "samples/topo-m/8x-v100-cube-mesh.txt", shared / "hosts/p5-8x-h100.tar.gz"
    found = topology(host, "--nvlink", mesh, "--pick", 2, "--include", "53:00.0")
    assert found["links"][0][:6] == ["X", "NV1", "NV1", "NV2", "NV2", "SYS"]
    assert found["picked"] == [found["gpus"][0], found["gpus"][3]]
    fewer = shared / "hosts/lassen-4x-v100.tar.gz"
    assert "describes 8 GPUs, and this host has 4" in topology(fewer, "--nvlink", mesh, status=2)


@pytest.mark.parametrize(
    "text",
    [
        "\t\x1b[4mGPU0\tGPU1\tCPU Affinity\x1b[0m\nGPU0\t X \tNV4\t0-3\nGPU1\tNV4\t X \t0-3\n",
        "$ nvidia-smi topo -m\r\n> GPU0  GPU1 NIC0\r\n> GPU0  X NV4 SYS\r\n> GPU1 NV4  X SYS\r\n",
        "| | GPU0 | GPU1 |\n|---|---|---|\n| GPU0 | X | NV4 |\n| GPU1 | NV4 | X |",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_matrix_as_people_paste_it(tmp_path, text, encoding):
    (tmp_path / "m").write_bytes(text.encode(encoding))
    assert topo_matrix.read(str(tmp_path / "m")).cells == (("X", "NV4"), ("NV4", "X"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("GPU0 GPU1\nGPU0 X NV4\n", "no row for GPU1"),
        ("GPU0 GPU1\nGPU0 X\nGPU1 NV4 X", "line 2"),
        ("GPU0 GPU1\nGPU0 X NV4\nGPU1 NV2 X", "disagree"),
    ],
)
def test_a_wrong_matrix_is_named(host, topology, tmp_path, text, cause):
    (tmp_path / "m").write_text(text)
    assert cause in topology(host, "--nvlink", tmp_path / "m", status=2)


def test_only_free_gpus_are_picked_and_one_spares_the_pair(switched, topology, tmp_path):
    assert topology(switched, "--pick", 2)["picked"] == GPUS[:2]
    assert topology(switched, "--pick", 1)["picked"] == GPUS[5:]
    assert topology(switched, "--pick", 2, "--include", GPUS[4])["picked"] == GPUS[3:5]
    uri = guests.driver_uri(tmp_path / "node.xml", [guests.domain("g", GPUS[0], running=False)])
    (tmp_path / "agent.conf").write_text(f"[libvirt]\nuri = {uri}\n")
    faults.fall_off_bus(switched, GPUS[1])
    given = ("--config-file", tmp_path / "agent.conf", "--busy", f"{GPUS[2]},{GPUS[3]}")
    found = topology(switched, *given, "--pick", 2)
    assert found["states"] == ["busy", "unfit", "busy", "busy", "picked", "picked"]
    assert topology(switched, *given, "--pick", 3, status=1)["picked"] == []
    assert topology(switched, *given, "--pick", 2, "--include", GPUS[0], status=1)["picked"] == []
    for wrong in (("--pick", 0), ("--busy", "0000:02:00.0"), ("--busy", "x")):
        assert "error" in topology(switched, *wrong, status=2)


@pytest.mark.parametrize("make", [meshes.pcie_tree, meshes.nvlink_mesh])
def test_the_pick_is_the_best_that_brute_force_finds(make):
    for seed in range(400):
        chance = random.Random(seed)
        scores = make(chance.randint(1, 11), chance)
        free = sorted(chance.sample(range(len(scores)), chance.randint(1, len(scores))))
        count = chance.randint(1, len(free))
        required = set(chance.sample(free, chance.choice((0, 0, chance.randint(0, count)))))

        def merit(gpus, scores=scores, free=free):
            rest = [each for each in free if each not in gpus]
            left = sorted((scores[a][b] for a, b in itertools.combinations(rest, 2)), reverse=True)
            return meshes.total(scores, gpus), left

        best = max(
            (s for s in itertools.combinations(free, count) if required <= set(s)), key=merit
        )
        found = pick(scores, free, count, required)
        assert (found.gpus, found.score, found.proven) == (best, merit(best)[0], True), seed


def test_a_mesh_too_large_to_enumerate_says_so():
    size = LARGEST_MESH + 2
    found = pick(meshes.nvlink_mesh(size, random.Random(0)), range(size), 5, {3})
    assert (len(found.gpus), 3 in found.gpus, found.proven) == (5, True, False)


def test_the_tree_is_drawn_and_outside_text_stays_text(switched, cli, tmp_path):
    switched.add("0000:91:00.0", "cabc:0370", "120000")
    (tmp_path / "v").mkdir()
    device = {"vendor": "<a>", "model": "&]]>", "uuid": "u", "topology": {"busID": "91:00.0"}}
    (tmp_path / "v/d.json").write_text(json.dumps(device))
    (tmp_path / "agent.conf").write_text(f"[vendor_files]\ndirectory = {tmp_path}/v\n")
    options = ("--sysroot", switched.root, "--svg", tmp_path / "t.svg", "--pick", 2)
    done = cli("--config-file", tmp_path / "agent.conf", "topology", *options)
    assert "|  |  |- GPU0  0000:13:00.0  NVIDIA A100 40GB  [picked]" in done.out
    texts = [each.text for each in ElementTree.parse(tmp_path / "t.svg").iter()]
    assert {"GPU6  <a> &]]>", "switch 0000:11:00.0", "PXB"} <= set(texts)
