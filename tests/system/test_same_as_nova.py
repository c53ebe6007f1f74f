"""Seeded random hosts and configurations, given to both Nova and the agent."""

import random
import re

import pytest

from lab import hosts, random_hosts
from lab.agent import Agent
from node_agent.host.functions import read_functions
from node_agent.host.nova.source import NovaSource
from node_agent.host.scan import scan
from node_agent.host.sysroot import Directory
from node_agent.policy.classify import GpuRules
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
    # Nova offers even a card that a finding would fence.
    agent.configure(nova={"version": "2026.2"}, health={"fencing": "report"})

    refusal = nova.start_compute(f"nova-{name}", host, files) or nova.control("logged_errors")
    stoppers = [each for each in agent.findings() if STOPS_NOVA.search(each["message"])]
    assert bool(stoppers) == bool(refusal), (refusal, stoppers)
    if refusal:
        return

    specs = NovaSource().read(list(map(str, files))).config.specs
    root = Directory(str(host.root))
    index = {id(spec): position for position, spec in enumerate(specs)}
    assert nova.control("tracked") == {
        str(each.function.address): [each.device_type, index[id(each.spec)]]
        for each in matching.match(specs, read_functions(root, scan(root, GpuRules())))
    }

    agent.json("sync")
    gpu_traits = placement.traits(name)
    assert not MARKERS & set().union(*map(placement.traits, placement.names(name)))
    assert tree(placement, name, gpu_traits) == tree(placement, f"nova-{name}", MARKERS)


@pytest.mark.parametrize(
    "value",
    ["$console_host", "${console_host}", "$vnc.server_listen", "$mine", "nvidia-232$nothing"],
)
def test_a_reference_works_exactly_where_it_works_in_nova(
    nova, placement, host, name, tmp_path, value
):
    hosts.add_t4(host, "0000:3b:00.0")
    (tmp_path / "nova.conf").write_text(
        "[DEFAULT]\nconsole_host = nvidia-232\nmine = nvidia-232\n"
        f"[vnc]\nserver_listen = $console_host\n[devices]\nenabled_mdev_types = {value}\n"
    )
    refusal = nova.start_compute(name, host, [tmp_path / "nova.conf"])
    novas = not refusal and placement.totals(name) == {"pci_0000_3b_00_0": {"VGPU": 4}}
    reading = NovaSource().read([str(tmp_path / "nova.conf")])
    ours = [each.type for each in reading.config.mdev_sections] == ["nvidia-232"]
    assert ours == novas == (not reading.findings) == ("mine" not in value and "-" not in value)
