"""The generated files and the running agent, with a real Nova."""

import time

import pytest
import requests

from lab import agent as node_agent
from lab import guests, hosts
from lab.agent import Agent
from lab.waiting import until
from node_agent.host.libvirt import documents

A2, T4, L40S, AMD = "0000:17:00.0", "0000:3b:00.0", "0000:26:00.0", "0000:45:00.0"
A100S, H100 = {"0000:b1:00.0", "0000:ca:00.0"}, "0000:e3:00.0"
CHOICE = (
    *("--vgpu", f"{A2}=NVIDIA A2-4Q", "--vgpu", f"{T4}=nvidia-232", "--vgpu", f"{L40S}=L40S-24Q"),
    *("--passthrough", "all", "--live-migration"),
)


@pytest.fixture
def everything(mixed):
    hosts.add_t4(mixed, T4)
    for vf in hosts.add_l40s(mixed, L40S, vfs=4)[:2]:
        mixed.add_vendor_vfio(vf, hosts.L40S_TYPES, current=1155)
    mixed.add(AMD, "1002:74a1", "120000", driver="gim")
    mixed.add_vfs(AMD, 2, product="74b5")
    mixed.add(H100, "10de:2331", driver="vfio-pci", sriov_totalvfs=32, sriov_numvfs=0)
    return mixed


@pytest.fixture
def compute(nova, everything, beside_nova, name, tmp_path):
    def generate(what):
        return node_agent.output("--config-file", beside_nova.config, "generate", what, *CHOICE)

    def start(with_provider_config=False):
        text = generate("nova-conf")
        if with_provider_config:
            (tmp_path / "providers").mkdir()
            (tmp_path / "providers/gpu.yaml").write_text(generate("provider-config"))
            text += f"[compute]\nprovider_config_location = {tmp_path}/providers\n"
        (tmp_path / "nova.conf").write_text(text)
        beside_nova.configure(nova={"config_files": tmp_path / "nova.conf"})
        refusal = nova.start_compute(name, everything, [tmp_path / "nova.conf"])
        assert refusal is None, refusal
        return generate("flavors")

    return start


def snapshot(placement, name):
    return {
        each: (placement.find(each)["generation"], placement.traits(each))
        for each in placement.names(name)
    }


def test_the_generated_flavors_boot_on_the_right_cards(
    cloud, nova, compute, functions_of, everything, beside_nova, name, tmp_path
):
    nova.run_commands(compute())
    nova.make_zone(name, name)
    with beside_nova.running():
        cloud.wait_until_synced(name)

        def boot(flavor):
            return functions_of(nova.boot(flavor, zone=name))

        a2_vfs = [boot("gpu.small.a2-4q") for _ in range(4)]
        assert set().union(*a2_vfs) == {f"0000:17:00.{function}" for function in (4, 5, 6, 7)}
        # The T4 has VGPUs to spare, and the root has the A2's trait.
        assert "No valid host" in nova.boot("gpu.small.a2-4q", name)["fault"]["message"]
        assert boot("gpu.small.t4-4q") == {T4}
        assert boot("gpu.multi.a100-40gb-20f1") == A100S
        assert boot("gpu.dedicated.h100-80gb-2331-pf") == {H100}
        assert boot("gpu.small.l40s-24q") < {"0000:26:00.4", "0000:26:00.5"}
        assert boot("gpu.small.mi300x-74b5-vf") < {"0000:45:00.4", "0000:45:00.5"}

    libvirt = nova.control("hypervisor")
    assert sum("managed='no'" in xml for xml in libvirt["guests"].values()) == 1
    for mdev in map(documents.parse_node_device, libvirt["mdevs"]):
        if mdev.uuid != hosts.MDEV:
            everything.add_mdev(str(mdev.parent), mdev.type, mdev.uuid)
    held = {id_: documents.parse_guest([xml], True) for id_, xml in libvirt["guests"].items()}
    domains = [
        guests.domain(id_, *map(str, guest.pci_devices), *guest.mdevs, uuid=id_)
        for id_, guest in held.items()
    ]

    def findings(domains):
        uri = guests.driver_uri(tmp_path / "node.xml", (*guests.node_devices(everything), *domains))
        beside_nova.configure(libvirt={"uri": uri})
        return [each["code"] for each in beside_nova.findings()]

    assert findings(domains) == []
    assert findings(domains[1:]) == ["ALLOCATION_MISMATCH"]


@pytest.mark.parametrize("with_provider_config", [False, True])
def test_nova_and_the_agent_settle_without_errors_or_writes(
    cloud, placement, nova, compute, beside_nova, name, with_provider_config
):
    compute(with_provider_config)
    a2 = f"{name}_pci_0000_17_00_4"
    assert ("CUSTOM_NVIDIA_A2" in placement.traits(a2)) == with_provider_config
    beside_nova.configure(discovery={"interval": 0.2})
    with beside_nova.running():
        cloud.wait_until_synced(name)
        nova.control("refresh")
        time.sleep(1.5)
        before, writes = snapshot(placement, name), placement.writes()
        agent_writes = cloud.writes()
        for _ in range(4):
            reads = len(placement.agent_requests())
            nova.control("refresh")
            until(lambda reads=reads: len(placement.agent_requests()) > reads + 4)

    assert (cloud.writes(), placement.writes()) == (agent_writes, writes)
    assert snapshot(placement, name) == before
    assert {"CUSTOM_NVIDIA_A2", "OWNER_NOVA"} <= placement.traits(a2)
    assert "CUSTOM_NVIDIA_A100_40GB" in placement.traits(f"{name}_0000:B1:00.0")
    assert nova.control("logged_errors") == []
    assert cloud.conditions(name)["GPUAuditPassed"]["reason"] == "Passed"


def test_a_tenant_boots_each_flavor_for_cobaltcore(
    nova, placement, host, functions_of, name, tmp_path
):
    hosts.add_t4(host, T4)
    cards = [f"0000:{bus}:00.0" for bus in ("41", "42", "b1", "b2")]
    for number, card in enumerate(cards):
        host.add(card, "10de:20f1", driver="vfio-pci", numa=number // 2)
    agent, conf = Agent(tmp_path / "agent", name, host.root, None, placement), tmp_path / "gpu.conf"
    choice = ("--vgpu", f"{T4}=T4-1Q", "--passthrough", "all")
    conf.write_text(
        agent.json("generate", "nova-conf", *choice)["text"]
        + "[compute]\ncpu_dedicated_set = 0-63\n"
    )
    agent.configure(nova={"config_files": conf})
    assert nova.start_compute(name, host, [conf]) is None
    nova.make_zone(name, name)
    agent.json("sync")
    made = agent.json("generate", "flavors", *choice, "--cobaltcore", "--sizes", "2,3,4")
    for flavor in made["flavors"]:
        body = {key: flavor[key] for key in ("vcpus", "ram", "disk")} | {
            "name": name + flavor["name"]
        }
        path = (
            "/v2.1/flavors/" + nova.call("POST", "/v2.1/flavors", {"flavor": body})["flavor"]["id"]
        )
        nova.call("POST", f"{path}/os-extra_specs", {"extra_specs": flavor["properties"]})
    counts = []
    for flavor in made["flavors"]:
        server = nova.boot(name + flavor["name"], zone=name)
        assert server["status"] == "ACTIVE", flavor
        counts.append(len(functions_of(server)))
        xml = nova.control("hypervisor")["guests"][server["id"]]
        assert "<vcpupin" in xml
        nova.delete(server)
    assert counts == [1, 1, 2, 3, 4]

    nova.call(
        "POST", "/v2.1/flavors", {"flavor": {"name": name, "vcpus": 1, "ram": 512, "disk": 0}}
    )
    with pytest.raises(requests.HTTPError, match="zero disk"):
        nova.boot(name, zone=name)
