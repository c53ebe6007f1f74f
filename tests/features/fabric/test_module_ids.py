import gzip
import json

import pytest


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


def test_the_ids_of_a_partition_in_use_cannot_change(bench):
    bench.hook("prepare", bench.guest("g", 3))
    in_order = {a: n for n, a in enumerate(sorted(bench.board.addresses.values()), 1)}
    right = bench.board.module_map.read_text()
    bench.board.module_map.write_text(json.dumps(in_order))
    assert "That partition is in use" in bench.refusal("recover", status=2)
    bench.board.module_map.write_text(right)
    bench.hook("release", bench.guest("g", 3))
    bench.board.module_map.write_text(json.dumps(in_order))
    assert "The module ids have changed" in bench.json("list")["warnings"][0]
