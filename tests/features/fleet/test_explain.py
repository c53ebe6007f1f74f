"""`explain`, on what built hosts publish. tests/system compares it with Nova's scheduler."""

import json

import pytest

from lab import guests, hosts
from lab.agent import Agent
from lab.servers.base import unused_port

ONE, TWO = "0000:b1:00.0", "0000:ca:00.0"
NOVA = """\
[devices]
enabled_mdev_types = nvidia-746
[mdev_nvidia-746]
device_addresses = 0000:17:00.4,0000:17:00.5
[pci]
report_in_placement = true
device_spec = {"product_id": "20f1", "traits": "FAST"}
alias = {"name": "a100", "vendor_id": "10de", "product_id": "20f1"}
alias = {"name": "pf", "vendor_id": "10de", "product_id": "20f1", "device_type": "type-PF"}
alias = {"name": "slow", "vendor_id": "10de", "product_id": "20f1", "traits": "SLOW"}
alias = {"name": "classy", "vendor_id": "10de", "product_id": "20f1", "resource_class": "OTHER"}
"""


@pytest.fixture(scope="module")
def fleet(cloud, tmp_path_factory):
    """Two hosts with an A100 on each NUMA node. The busy one has given one away."""
    folder, items = tmp_path_factory.mktemp("explain"), []
    (folder / "nova.conf").write_text(NOVA)
    for name, domains in (("explain-idle", []), ("explain-busy", [guests.domain("g", ONE)])):
        host = hosts.mixed_server(folder / name)
        host.write(TWO, numa_node=0)
        agent = cloud.enrol(folder / f"{name}-agent", name, host.root)
        agent.configure(nova={"config_files": folder / "nova.conf"})
        agent.set_guests(*domains)
        agent.json("sync")
        items.append(cloud.kubernetes.hypervisor(name))
        items[-1]["status"]["capacity"] = {"cpu": 64, "memory": "64Gi"}
    (folder / "fleet.json").write_text(json.dumps({"items": items}))
    return folder / "fleet.json"


@pytest.mark.parametrize(
    ("properties", "steps", "said"),
    [
        ("pci_passthrough:alias=a100:1", [None, None], ""),
        ("pci_passthrough:alias=a100:2", [None, "count"], "needs 2. The rest: 1 card in use"),
        ("pci_passthrough:alias=a100:3", ["count", "count"], "It needs more cards"),
        ("pci_passthrough:alias=a101:1", ["alias", "alias"], "No host's nova.conf has"),
        ("pci_passthrough:alias=pf:1", ["alias", "alias"], "the device_type type-PCI"),
        ("pci_passthrough:alias=slow:1", ["traits", "traits"], "lacks CUSTOM_SLOW"),
        ("pci_passthrough:alias=classy:1", ["class", "class"], "no CUSTOM_OTHER, but CUSTOM_PCI"),
        ("pci_passthrough:alias=a100:2 hw:numa_nodes=1", ["NUMA", "count"], "not on 1 NUMA node"),
        ("pci_passthrough:alias=a100:2 hw:numa_nodes=2", [None, "count"], ""),
        ("resources:VGPU=1 trait:CUSTOM_NVIDIA_A2=required", [None, None], ""),
        ("resources:VGPU=1 trait:CUSTOM_NVIDIA_A100_40GB=required", [None, None], ""),
        (
            "resources1:VGPU=1 trait1:CUSTOM_NVIDIA_T4=required",
            ["traits"] * 2,
            "lacks CUSTOM_NVIDIA_T4",
        ),
        ("resources:VGPU=1 trait:CUSTOM_NVIDIA_A2=forbidden", ["traits"] * 2, "the flavor forbids"),
        ("resources:VGPU=2", ["count", "count"], "One provider serves a request group"),
        ("resources1:VGPU=1 resources2:VGPU=1 group_policy=isolate", [None, None], ""),
        ("resources:PGPU=1", ["class", "class"], "no PGPU"),
        ("resources:VGPU=1 resources:VCPU=65", ["size", "size"], "64 vCPUs free"),
        ("resources:VGPU=1 trait:HW_CPU_X86_AVX2=required", [None, None], "Not checked"),
    ],
)
def test_the_step_that_stops_each_host(cli, fleet, properties, steps, said):
    command = ("explain", "--fleet", fleet, *(f"--property={each}" for each in properties.split()))
    done = cli(*command, "--format", "json")
    result = json.loads(done.out)
    assert [each["step"] for each in result["hosts"]] == steps
    assert result["steps"][-1]["hosts"] == steps.count(None)
    assert (done.status, result["schedulable"]) == (int(None not in steps), None in steps)
    assert said in cli(*command).out


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--property=resources:VGPU=one", "whole number"),
        ("--property=trait:CUSTOM_X=yes", "required or forbidden"),
        ("--property=pci_passthrough:alias=a100", "NAME:COUNT"),
        ("--property=VGPU", "KEY=VALUE"),
        ("--flavor=gpu", "no credentials"),
    ],
)
def test_bad_input_is_named(cli, fleet, argument, cause):
    done = cli("explain", "--fleet", fleet, argument)
    assert (done.status, cause in done.err) == (2, True)


def test_an_endpoint_that_is_not_novas(placement, host, fleet, tmp_path):
    agent = Agent(tmp_path / "agent", "desk", host.root, None, placement)
    done = agent.command("explain", "--fleet", fleet, "--flavor", "gpu")
    assert (done.returncode, "The flavor gpu cannot be read" in done.stderr) == (2, True)
    agent.configure(nova={"endpoint": f"http://127.0.0.1:{unused_port()}"})
    assert agent.command("explain", "--fleet", fleet, "--flavor", "gpu").returncode == 3
