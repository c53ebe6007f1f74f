import json

from lab import fleets
from lab.agent import in_process
from node_agent.documents import to_json
from node_agent.features.fleet.status import describe_mobility
from node_agent.policy.describe import details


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


def test_a_partitions_guest_is_drained_only_to_the_same_partition(bench, tmp_path):
    nova_conf, fleet = tmp_path / "nova.conf", tmp_path / "fleet.json"
    nova_conf.touch()
    bench.agent.configure(nova={"config_files": nova_conf})

    def laid_out(name, sizes, *domains):
        nova_conf.write_text(bench("generate", "nova-conf", "--partitions", sizes).out)
        bench.agent.set_guests(*domains)
        agent = in_process(bench.agent.config)
        mobility = describe_mobility(agent.settings, agent.snapshot())
        made = fleets.hypervisor(name)
        made["status"]["gpu"] = to_json(details(agent.snapshot())) | {"mobility": to_json(mobility)}
        return made

    others = [laid_out("pairs", "2+2+2+2"), laid_out("same", "4+4")]
    source = laid_out("hv", "4+2+1+1", bench.guest("g", 1))
    for items, destination in ((others, "same"), (others[:1], None)):
        fleet.write_text(json.dumps({"items": [source, *items]}))
        plan = json.loads(bench("preflight", "--fleet", fleet, "--format", "json").out)
        assert plan["instances"][0]["destination"] == destination
    assert "CUSTOM_NVIDIA_H200_4X_P1" in plan["shortfalls"][0]["message"]
