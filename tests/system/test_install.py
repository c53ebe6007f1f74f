"""The package away from the checkout, and without the extras."""

import json
import shutil
import subprocess
import sys

import pytest

from lab import agent as node_agent
from lab import hosts, paths


def run(*command, cwd="/"):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository of the working tree as it is now, and what is built from it."""
    copy = tmp_path_factory.mktemp("copy")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=paths.PROJECT).splitlines():
        if (paths.PROJECT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(paths.PROJECT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Copy", cwd=copy)
    run(sys.executable, "-m", "build", cwd=copy)
    return {
        "wheel": next(copy.glob("dist/*.whl")),
        "sdist": next(copy.glob("dist/*.tar.gz")),
        "git": f"git+file://{copy}",
    }


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_runs(sources, environment, placement, agent, name, kind):
    program = environment / "bin/node-agent"
    run(environment / "bin/pip", "uninstall", "-y", "hypervisor-node-agent")
    assert not program.exists()
    run(environment / "bin/pip", "install", "--no-compile", sources[kind])
    agent.configure(libvirt={"uri": "test:///default"})

    def call(command):
        arguments = ("--config-file", agent.config, command, "--format", "json")
        return json.loads(node_agent.output(*arguments, program=program))

    found = call("discover")
    assert len(found["gpuDevices"]) == 3
    assert "hypervisor-node-agent[libvirt]" in found["warnings"][0]
    assert call("sync")["changes"]
    agent.configure(kubelet={"plugins": "vfio", "directory": agent.state_path})
    lacking = node_agent.command("--config-file", agent.config, "run", program=program)
    assert (lacking.returncode, "its extra [kubelet]" in lacking.stderr) == (2, True)
    assert placement.traits(name) == hosts.MIXED_TRAITS
    assert (environment / "share/hypervisor-node-agent/node-agent.service").exists()
