"""`explain` and `report` against Nova's own scheduler, on seeded fleets that fill up."""

import itertools
import json
import random
from collections import Counter

import pytest

from lab import fleets, guests, hosts, manual
from node_agent.features.fleet import preflight

T4, BUSES = "0000:3b:00.0", ("41", "42", "b1", "b2")
TAGGED = ("live", "untagged", "cold")
ALWAYS = [
    {"pci_passthrough:alias": "a100:1", "hw:numa_nodes": "3"},
    {"pci_passthrough:alias": "a100:2", "resources:PCPU": "2", "group_policy": "none"},
    {"pci_passthrough:alias": "a100:1,audio:1", "group_policy": "none"},
    {"pci_passthrough:alias": "live:1"},
    {"pci_passthrough:alias": "a100:5", "group_policy": "none"},
]
COUNTED = (
    [("large", {"resources:VGPU": "1"}, None)],
    [("pair", {"pci_passthrough:alias": "a100:2", "group_policy": "none"}, 1536)],
)
"""For each seed, the flavors that are booted until no more fit. No size means a large one."""
NOVA = """\
[devices]
enabled_mdev_types = nvidia-232
[pci]
report_in_placement = true
device_spec = {"product_id": "20f1", "traits": "FAST"}
device_spec = {"product_id": "2331", "resource_class": "H100", "live_migratable": "no"}
device_spec = {"product_id": "1aef"}
alias = {"name": "audio", "vendor_id": "10de", "product_id": "1aef"}
alias = {"name": "live", "vendor_id": "10de", "product_id": "20f1", "live_migratable": "yes"}
alias = {"name": "untagged", "vendor_id": "10de", "product_id": "20f1", "live_migratable": "no"}
alias = {"name": "cold", "vendor_id": "10de", "product_id": "2331", "resource_class": "H100", "device_type": "type-PF", "live_migratable": "no"}
alias = {"name": "a100", "vendor_id": "10de", "product_id": "20f1", "traits": "FAST"}
alias = {"name": "slow", "vendor_id": "10de", "product_id": "20f1", "traits": "SLOW"}
alias = {"name": "h100", "vendor_id": "10de", "product_id": "2331", "resource_class": "H100", "device_type": "type-PF"}
alias = {"name": "untyped", "vendor_id": "10de", "product_id": "2331", "resource_class": "H100"}
alias = {"name": "classless", "vendor_id": "10de", "product_id": "2331", "device_type": "type-PF"}
[compute]
cpu_shared_set = 0-15,32-47
cpu_dedicated_set = 16-31,48-63
[filter_scheduler]
pci_in_placement = true
"""  # noqa: E501


def random_host(chance, folder):
    host = hosts.empty_server(folder)
    if chance.random() < 0.6:
        hosts.add_t4(host, T4)
    for bus in chance.sample(BUSES, chance.randint(2, 4)):
        ids, extra = chance.choice(
            [("20f1", {})] * 3 + [("2331", {"sriov_totalvfs": 32, "sriov_numvfs": 0})]
        )
        host.add(f"0000:{bus}:00.0", f"10de:{ids}", driver="vfio-pci", numa=int(bus > "a"), **extra)
        if chance.random() < 0.4:
            host.add(f"0000:{bus}:00.1", "10de:1aef", "040300", numa=int(bus > "a"))
    return host


def random_properties(chance):
    if chance.random() < 0.35:
        group = chance.choice(("", "1"))
        found = {f"resources{group}:VGPU": chance.choice("1123")}
        trait = chance.choice(("CUSTOM_NVIDIA_T4", "CUSTOM_NVIDIA_A100_40GB", None))
        return found | (
            {f"trait{group}:{trait}": chance.choice(("required",) * 3 + ("forbidden",))}
            if trait
            else {}
        )
    alias = chance.choice(("a100",) * 5 + ("h100", "h100", "slow", "untyped", "classless", *TAGGED))
    found = {"pci_passthrough:alias": f"{alias}:{chance.choice('1122')}", "group_policy": "none"}
    if chance.random() < 0.25:
        found["pci_passthrough:alias"] += ",audio:1"
    if chance.random() < 0.25:
        found["resources:PCPU"] = "2"
    elif chance.random() < 0.5:
        found["hw:numa_nodes"] = chance.choice("1123")
    if chance.random() < 0.2:
        found["hw:pci_numa_affinity_policy"] = "preferred"
    if chance.random() < 0.2:
        found["trait:CUSTOM_NVIDIA_T4"] = "required"
    return found


def used_of_other_devices(hypervisor):
    """The agents' libvirt has none of Nova's guests, so only the allocations show these."""
    devices = hypervisor["status"]["gpu"]["mobility"].get("otherDevices", ())
    return sum(slots["used"] for device in devices for slots in device["slots"])


@pytest.mark.parametrize("seed", range(2))
def test_its_verdict_is_the_schedulers(cloud, nova, name, tmp_path, seed):
    chance, agents, conf = random.Random(seed), {}, tmp_path / "nova.conf"
    qemu = {}
    conf.write_text(NOVA)
    for trait in ("CUSTOM_SLOW", "CUSTOM_NVIDIA_T4", "CUSTOM_NVIDIA_A100_40GB"):
        cloud.placement.call("PUT", f"/traits/{trait}")
    cloud.placement.call("PUT", "/resource_classes/CUSTOM_PCI_10DE_2331")
    for number in range(3):
        host = random_host(chance, tmp_path / f"host{number}")
        agent = agents[f"{name}-{number}"] = cloud.enrol(
            tmp_path / f"agent{number}", f"{name}-{number}", host.root, "nova"
        )
        agent.configure(nova={"config_files": conf, "endpoint": f"{nova.url}/v2.1"})
        agent.configure(
            libvirt={"uri": guests.driver_uri(host.root / "libvirt.xml", guests.node_devices(host))}
        )
        qemu[agent.name] = chance.choice(("8.2.2", "8.2.10", "10.0.0"))
        assert nova.start_compute(agent.name, host, [conf], bool(number), qemu[agent.name]) is None
        agent.json("sync")
    nova.make_zone(name, *agents)

    def ask(*arguments):
        items = [cloud.kubernetes.hypervisor(each) for each in agents]
        (tmp_path / "fleet.json").write_text(json.dumps(items))
        return agent.command(*arguments, "--fleet", tmp_path / "fleet.json", "--format", "json")

    def explained(flavor):
        return ask("explain", "--flavor", flavor)

    def create_flavor(flavor, properties, ram=1536):
        vcpus = int(properties.get("resources:PCPU", 6))
        body = {"flavor": {"name": flavor, "vcpus": vcpus, "ram": ram, "disk": 1}}
        path = "/v2.1/flavors/" + nova.call("POST", "/v2.1/flavors", body)["flavor"]["id"]
        nova.call("POST", f"{path}/os-extra_specs", {"extra_specs": properties})

    steps, audio, booted = Counter(), Counter(), []
    for number, properties in enumerate([*ALWAYS, *(random_properties(chance) for _ in range(18))]):
        flavor = f"{name}-flavor{number}"
        create_flavor(flavor, properties)
        result = json.loads(explained(flavor).stdout)
        server = nova.boot(flavor, zone=name)
        assert (server["status"] == "ACTIVE") == result["schedulable"], (
            properties,
            result,
            server.get("fault"),
        )
        steps.update(each["step"] for each in result["hosts"])
        if result["schedulable"]:
            chosen = server["OS-EXT-SRV-ATTR:host"]
            assert chosen in [each["name"] for each in result["hosts"] if each["fits"]]
            agents[chosen].json("sync")
            booted.append(server)
            audio[chosen] += "audio" in properties.get("pci_passthrough:alias", "")
            assert used_of_other_devices(cloud.kubernetes.hypervisor(chosen)) == audio[chosen]
        else:
            assert "No valid host" in server["fault"]["message"]
    assert steps.keys() >= {None, "alias", "count", "NUMA"}, steps
    for source, destination in itertools.permutations(agents, 2):
        leaving = fleets.hypervisor(source, guests=[fleets.guest("g")], qemu=qemu[source])
        fleet = fleets.parsed([leaving, fleets.hypervisor(destination, qemu=qemu[destination])])
        is_live = preflight.plan([source], fleet).moves[0].strategy == "live"
        assert is_live == nova.control("may_move_live", source=source, destination=destination)
    unknown = explained(f"{name}-flavour1")
    assert (unknown.returncode, f"nearest names are {name}-flavor1" in unknown.stderr) == (2, True)

    for server in booted:
        nova.delete(server)
    for each in agents.values():
        each.json("sync")
    nova.run_commands("true")  # This writes the client's clouds.yaml.
    login = {"OS_CLIENT_CONFIG_FILE": nova.folder / "clouds.yaml", "OS_CLOUD": "lab"}
    desk = manual.Desk(tmp_path / "desk", login, {})

    # `report` says how many could boot. Memory limits one seed's flavor, and the cards the other's.
    memory = cloud.placement.inventories(agent.name)["MEMORY_MB"]["total"]
    for suffix, properties, ram in COUNTED[seed]:
        create_flavor(flavor := f"{name}-{suffix}", properties, ram or memory * 2 // 5)
        ask("fleet")  # This saves the objects.
        rows = json.loads(
            desk.run(f"node-agent report --fleet {tmp_path}/fleet.json --format json")
        )["flavors"]
        (free,) = (row["free"] for row in rows if row["name"] == flavor)
        servers = [nova.boot(flavor, zone=name) for _ in range(free + 1)]
        assert [server["status"] for server in servers] == ["ACTIVE"] * free + ["ERROR"], flavor
        assert free > 0
