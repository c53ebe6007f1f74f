"""Seeded random hosts and configurations, given to both Nova and the agent."""

import random
import re

import pytest

from lab import random_hosts
from lab.agent import Agent
from node_agent.host.functions import read_functions
from node_agent.host.nova.source import NovaSource
from node_agent.host.sysroot import Directory
from node_agent.policy.nova import matching

MARKERS = {"COMPUTE_MANAGED_PCI_DEVICE", "OWNER_NOVA"}
STOPS_NOVA = re.compile("nova-compute (will not start|fails)")


def tree(placement, root, aside):
    return {
        name.removeprefix(root): (placement.inventories(name), placement.traits(name) - aside)
        for name in placement.names(root)
        if name != root
    }


@pytest.mark.parametrize("seed", range(80))
def test_the_agent_refuses_matches_and_builds_as_nova_does(nova, placement, name, tmp_path, seed):
    rng = random.Random(seed)
    host = random_hosts.build_host(rng, tmp_path / "host")
    files = random_hosts.write_nova_conf(rng, host, tmp_path)
    agent = Agent(tmp_path / "agent", name, host.root, None, placement)
    agent.configure(placement={"owner": "agent"}, nova={"config_files": ",".join(map(str, files))})

    refusal = nova.start_compute(f"nova-{name}", host, files) or nova.control("logged_errors")
    stoppers = [each for each in agent.findings() if STOPS_NOVA.search(each["message"])]
    assert bool(stoppers) == bool(refusal), (refusal, stoppers)
    if refusal:
        return

    specs = NovaSource().read(list(map(str, files))).config.specs
    index = {id(spec): position for position, spec in enumerate(specs)}
    assert nova.control("tracked") == {
        str(each.function.address): [each.device_type, index[id(each.spec)]]
        for each in matching.match(specs, read_functions(Directory(str(host.root))))
    }

    agent.json("sync")
    gpu_traits = placement.traits(name)
    assert not MARKERS & set().union(*map(placement.traits, placement.names(name)))
    assert tree(placement, name, gpu_traits) == tree(placement, f"nova-{name}", MARKERS)
