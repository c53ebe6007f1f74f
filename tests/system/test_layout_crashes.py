"""`layout apply` is killed after each of its effects on the machine, and then run again."""

import itertools
import json
import subprocess

import pytest

from lab import paths
from lab.agent import Agent
from lab.nvidia.driver import Driver

GPU = "0000:17:00.0"


@pytest.mark.parametrize(
    ("model", "before", "after", "vgpus", "instances"),
    [
        ("A100", "vgpu: {A100-10C: 1}", "vgpu: {A100-2-10C: 2}", {"A100-2-10C": 2}, {"2g.10gb": 2}),
        (
            "L40S",
            "passthrough: true",
            "vgpu: {L40S-4Q: 1, L40S-24Q: 1}",
            {"L40S-4Q": 1, "L40S-24Q": 1},
            {},
        ),
        ("H100", "vgpu: {H100-3-40C: 1}", "passthrough: true", {}, {}),
    ],
)
def test_the_next_run_finishes_what_a_kill_has_left(
    host, tmp_path, cli, model, before, after, vgpus, instances
):
    agent, file = Agent(tmp_path / "agent", "hv", host.root, None, None), tmp_path / "layout.yaml"

    def run(*arguments):
        driver.settle()
        done = cli("--config-file", agent.config, *arguments, "--format", "json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    def fences():
        stored = json.loads((agent.state_path / "state.json").read_text())
        return [card["byWork"] for card in stored["health"]["cards"]]

    def killed_after(count):
        command = [paths.NODE_AGENT, "--config-file", agent.config, "layout", "apply"]
        last = driver.effects + count
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            driver.after_effect = lambda: process.kill() if driver.effects == last else None
        driver.after_effect = lambda: None
        return process.returncode == -9

    with Driver(host) as driver:
        driver.add(GPU, model)
        agent.configure(layout={"file": file, **driver.options}, libvirt={"enabled": False})
        for count in itertools.count(1):
            file.write_text(f"{{version: 1, layouts: {{a: [{{{before}}}]}}}}")
            run("layout", "apply")
            file.write_text(f"{{version: 1, layouts: {{a: [{{{after}}}]}}}}")
            if not killed_after(count):
                break
            assert fences()[0]["layout"]
            run("layout", "apply")
            assert (driver.vgpus(GPU), driver.instances(GPU)) == (vgpus, instances)
            assert driver.driver_of(GPU) == ("nvidia" if vgpus else "vfio-pci")
            assert run("layout", "apply")["changes"] == []
            assert fences() == [{}]
    assert count > 4
