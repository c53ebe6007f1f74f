import contextlib
import json

import pytest

from lab import faults, hosts, pci_bus
from lab.agent import Agent, in_process
from lab.resets import Resets
from node_agent.documents import to_json
from node_agent.policy.health import report

GPU, OTHER = "0000:b1:00.0", "0000:ca:00.0"


class Site:
    """A host with two A100s that can be reset, and an agent that runs in this process."""

    def __init__(self, agent, resets, cli):
        self.agent, self.resets, self.host, self._cli = agent, resets, resets.host, cli
        agent.configure(lifecycle={"device_timeout": 3}, cleaning={"timeout": 5})
        agent.set_guests()

    def run(self, *arguments):
        return self._cli("--config-file", self.agent.config, *arguments)

    def json(self, *arguments, status=0):
        done = self.run(*arguments, "--format", "json")
        assert done.status == status, done.err
        self.said = done.err
        return json.loads(done.out)

    def switch_on(self, **options):
        """Switch cleaning on, for cards that a person vouches for."""
        self.agent.configure(cleaning={"enabled": True, **options})
        self.run("unfence", "all", "--force")

    def checks(self, *arguments, status=0):
        return {
            each["name"]: each["result"] for each in self.json(*arguments, status=status)["checks"]
        }

    def fence(self, address=GPU):
        with contextlib.closing(in_process(self.agent.config)) as agent:
            fences = to_json(report.fences(agent.snapshot().health))
        return next((each for each in fences if each["pciAddress"] == address), None)

    def findings(self):
        found = json.loads(self.run("doctor", "--format", "json").out)["findings"]
        return {each["code"]: f"{each['message']} {each['remedy']}" for each in found}

    def events(self, kind, address=GPU):
        return [each for each in self.json("history", address)["events"] if each["kind"] == kind]

    def command(self, script):
        path = self.agent.config.with_name("site check")
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        self.agent.configure(cleaning={"command": f"'{path}' --quick"})


@pytest.fixture
def resets(host):
    faults.boot(host)
    for address in (GPU, OTHER):
        hosts.add_a100(host, address)
    host.write(host.root / "sys/bus/pci/drivers/nvidia", unbind="")
    with pci_bus.running(host), Resets(host) as running:
        running.equip(GPU)
        running.equip(OTHER)
        yield running


@pytest.fixture
def site(resets, cli, tmp_path):
    return Site(Agent(tmp_path / "agent", "hv", resets.host.root, None, None), resets, cli)


@pytest.fixture
def in_cloud(cloud, resets, cli, name, tmp_path):
    return Site(cloud.enrol(tmp_path / "agent", name, resets.host.root), resets, cli)
