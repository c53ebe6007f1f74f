"""Fixed NVSwitch partitions, with a real Nova and the generated hook."""

import subprocess

from lab import agent as node_agent
from lab.fabric.boards import Hgx


def test_a_partitions_flavor_gets_exactly_its_gpus(cloud, nova, functions_of, host, name, tmp_path):
    board = Hgx(host, tmp_path / "board")
    agent = cloud.enrol(tmp_path / "agent", name, host.root, owner="nova")
    agent.configure(fabric=board.settings)

    def generate(*what):
        return node_agent.output("--config-file", agent.config, "generate", *what)

    layout = ("--partitions", "4+2+1+1")
    (tmp_path / "nova.conf").write_text(generate("nova-conf", *layout))
    agent.configure(nova={"config_files": tmp_path / "nova.conf"})
    assert nova.start_compute(name, host, [tmp_path / "nova.conf"]) is None
    agent.json("sync")
    nova.run_commands(generate("flavors", *layout))
    assert [each["code"] for each in agent.findings() if each["severity"] != "info"] == []

    # The small ones first: left to itself, Nova would break the large one up for them.
    for size, number in ((1, 12), (1, 14), (2, 5), (4, 1)):
        server = nova.boot(f"gpu.partition.h200-2335-{size}x-p{number}", name)
        assert functions_of(server) == set(board.gpus(number))
        xml = nova.control("hypervisor")["guests"][server["id"]]
        hook = ("sh", "-c", generate("hook"), "hook", server["name"], "prepare", "begin", "-")
        subprocess.run(hook, input=xml, text=True, check=True)
    assert board.active == {1, 5, 12, 14}
    assert "No valid host" in nova.boot("gpu.partition.h200-2335-2x-p5", name)["fault"]["message"]
