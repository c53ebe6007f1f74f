"""Free means that it can be sold now: with real servers, from the agent to `fleet`."""

import json
import os
import time
from datetime import UTC, datetime

import pytest

from lab import fleets, guests, hosts
from lab.waiting import until
from node_agent import __version__

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
CLASS = "CUSTOM_PCI_10DE_20F1"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
WITH_AUDIO = """\
[pci]
report_in_placement = true
device_spec = {"vendor_id": "10de", "product_id": "1aef"}
alias = {"name": "audio", "vendor_id": "10de", "product_id": "1aef"}
"""


@pytest.fixture
def counted(agent):
    """Return this host's rows after a sync, for its A100s and its A2."""
    agent.set_guests()
    agent.json("sync")

    def count(*filters, sync=True):
        if sync:
            agent.json("sync")
        return agent.json("fleet", "--host", agent.name, *filters)["hosts"]

    return count


def columns(kubernetes, name):
    header, row = (line.split() for line in kubernetes.kubectl("get", "hv", name).splitlines())
    return [int(row[header.index(each)]) for each in ("FREE", "USED", "FENCED")]


def test_allocations_reservations_and_fences_are_not_free(counted, agent, placement, kubernetes):
    name = agent.name
    assert (counted()[0]["gpus"]["free"], columns(kubernetes, name)) == (2, [3, 0, 0])
    leaked = placement.allocate(f"{name}_{ONE.upper()}", **{CLASS: 1})
    placement.put(f"{name}_{TWO.upper()}", "inventories", {CLASS: {"total": 1, "reserved": 1}})
    placement.put(f"{name}_pci_0000_17_00_5", "inventories", {"VGPU": {"total": 1, "reserved": 1}})
    a100, a2 = counted()
    assert [a100["gpus"][each] for each in ("free", "used", "unavailable")] == [0, 1, 1]
    assert a100["whyNot"] == {"reserved in Placement": 1}
    (kind,) = a2["vgpuTypes"]
    assert (kind["label"], kind["free"], kind["unavailable"]) == ("NVIDIA A2-4Q", 3, 1)
    assert agent.json("sync")["changes"] == []
    agent.json("fence", A2, "--reason", "fan")
    assert counted()[1]["whyNot"] == {"fenced by hand": 1}
    assert columns(kubernetes, name) == [0, 1, 1]
    placement.call("DELETE", leaked)
    agent.json("unfence", A2)
    assert [row["gpus"]["free"] for row in counted(sync=False)] == [1, 1]


@pytest.mark.parametrize(
    ("allocated", "reserved", "expected"),
    [(0, 0, [1, 0, 0]), (1, 0, [0, 1, 0]), (0, 1, [0, 0, 1]), (1, 1, [0, 1, 0])],
)
def test_nor_is_a_cards_audio_free_while_it_is_allocated_or_reserved(
    cloud, mixed, name, cli, tmp_path, allocated, reserved, expected
):
    audio, resource_class = "0000:b1:00.1", "CUSTOM_PCI_10DE_1AEF"
    mixed.add(audio, "10de:1aef", "040300", numa=1)
    (conf := tmp_path / "nova.conf").write_text(WITH_AUDIO)
    provider = f"{name}_{audio.upper()}"
    cloud.placement.create(name, VCPU=8)
    cloud.placement.create(provider, name, **{resource_class: 1})
    if allocated:
        cloud.placement.allocate(provider, **{resource_class: 1})
    inventory = {"total": 1, "reserved": reserved}
    cloud.placement.put(provider, "inventories", {resource_class: inventory})
    agent = cloud.enrol(tmp_path / "agent", name, mixed.root, "nova")
    agent.configure(nova={"config_files": conf})
    agent.set_guests()
    agent.json("sync")
    hypervisor = cloud.kubernetes.hypervisor(name)
    (device,) = hypervisor["status"]["gpu"]["mobility"]["otherDevices"]
    assert [device["slots"][0].get(each, 0) for each in ("free", "used", "reserved")] == expected
    (fleet := tmp_path / "fleet.json").write_text(json.dumps([hypervisor]))
    explained = cli("explain", "--fleet", fleet, "--property", "pci_passthrough:alias=audio:1")
    assert explained.status == (0 if expected[0] else 1), explained.out


def test_a_disabled_host_or_one_in_maintenance_has_nothing_free(
    counted, agent, placement, kubernetes
):
    traits = placement.traits(agent.name)
    placement.put(agent.name, "traits", [*traits, "COMPUTE_STATUS_DISABLED"])
    assert counted()[0]["whyNot"] == {"its host is disabled": 2}
    assert [each["free"] for each in counted()[1]["vgpuTypes"]] == [0]
    assert columns(kubernetes, agent.name) == [0, 0, 0]
    placement.put(agent.name, "traits", list(traits))
    kubernetes.merge(kubernetes.path(agent.name), {"spec": {"maintenance": "manual"}})
    assert counted()[0]["whyNot"] == {"its host is in maintenance": 2}
    assert columns(kubernetes, agent.name) == [0, 0, 0]
    kubernetes.merge(kubernetes.path(agent.name), {"spec": {"maintenance": ""}})
    assert counted()[0]["gpus"]["free"] == 2


def test_the_service_publishes_a_reservation_that_it_finds(agent, cloud, placement, kubernetes):
    agent.set_guests()
    with agent.running():
        cloud.wait_until_synced(agent.name)
        until(lambda: columns(kubernetes, agent.name) == [3, 0, 0])
        provider = f"{agent.name}_{TWO.upper()}"
        placement.put(provider, "inventories", {CLASS: {"total": 1, "reserved": 1}})
        agent.hang_up()
        until(lambda: columns(kubernetes, agent.name) == [2, 0, 0])


@pytest.mark.slow
def test_a_host_is_silent_once_its_lease_has_expired(counted, agent, cloud, kubernetes):
    path = f"{LEASES}/{agent.name}"
    assert (kubernetes.answers(path), counted()[0]["unavailable"]) == (False, None)
    with agent.running():
        until(lambda: kubernetes.answers(path))
    lease = kubernetes.get(path)
    assert (
        lease["metadata"]["ownerReferences"][0]["uid"]
        == kubernetes.hypervisor(agent.name)["metadata"]["uid"]
    )
    with agent.running():
        until(lambda: "Lease is kept" in agent.log())
    assert (kubernetes.get(path), counted()[0]["gpus"]["free"]) == (lease, 2)
    kubernetes.merge(path, {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})
    assert counted()[0]["whyNot"] == {"its host is silent": 2}
    with agent.running():
        until(lambda: counted(sync=False)[0]["gpus"]["free"] == 2)
    agent.json("withdraw")
    assert not kubernetes.answers(path)


def test_a_running_eviction_takes_room_and_no_guests(cloud, kubernetes, name, tmp_path):
    agents = []
    for suffix, domains in (("a", ["one"]), ("b", ["two"]), ("spare", [])):
        host = hosts.empty_server(tmp_path / suffix)
        hosts.add_a100(host, ONE)
        agents.append(cloud.enrol(tmp_path / f"{suffix}-agent", f"{name}-{suffix}", host.root))
        agents[-1].set_guests(*(guests.domain(each, ONE) for each in domains))
        labels = {"topology.kubernetes.io/zone": name}
        kubernetes.merge(kubernetes.path(agents[-1].name), {"metadata": {"labels": labels}})
        agents[-1].json("sync")
    a, b, _ = agents
    assert [each.command("preflight").returncode for each in (a, b)] == [0, 0]
    assert a.command("preflight", "--host", a.name, "--host", b.name).returncode == 1
    eviction = kubernetes.evict(name, b.name)
    assert [each.command("preflight").returncode for each in (a, b)] == [1, 0]
    saved = tmp_path / "fleet.json"
    saved.write_text(kubernetes.kubectl("get", "hypervisors,evictions,leases", "-o", "json"))
    assert a.command("preflight", "--host", a.name, "--fleet", saved).returncode == 1
    kubernetes.call("DELETE", eviction)
    assert a.command("preflight").returncode == 0


def test_versions_are_published(counted, agent, mixed, kubernetes):
    hosts.add_nameplate(mixed, A2, driver="570.133.10", firmware="94.07.5b.00.55")
    counted()
    details = kubernetes.hypervisor(agent.name)["status"]["gpu"]
    found = [
        (each.get("driverVersion"), each.get("firmwareVersion")) for each in details["devices"]
    ]
    assert found == [("570.133.10", "94.07.5B.00.55"), (None, None), (None, None)]
    target = ("--driver", "570.133.10", "--agent", __version__)
    assert agent.json("rollout", "--host", agent.name, *target)["done"] == [agent.name]


@pytest.fixture
def from_file(cli, tmp_path):
    def run(documents, *arguments, saved_at=None):
        (path := tmp_path / "fleet.json").write_text(json.dumps(documents))
        os.utime(path, (saved_at or time.time(),) * 2)
        return json.loads(cli("fleet", "--fleet", path, "--format", "json", *arguments).out)

    return run


@pytest.mark.parametrize(
    ("condition", "why"),
    [
        ({"type": "Onboarding", "status": "True", "reason": "Testing"}, "still onboarding"),
        ({"type": "Onboarding", "status": "False", "reason": "Succeeded"}, None),
        ({"type": "HypervisorDisabled", "status": "True"}, "disabled"),
        ({"type": "Ready", "status": "False"}, "not Ready"),
    ],
)
def test_the_operators_conditions(from_file, condition, why):
    host = fleets.busy_host("h", 1, [])
    host["status"]["conditions"] = [condition]
    (row,) = from_file([host])["hosts"]
    assert (row["unavailable"], row["gpus"]["free"]) == (why, int(not why))


@pytest.mark.parametrize(
    ("namespace", "later", "free"),
    [("default", 599, 1), ("default", 601, 0), ("kube-node-lease", 601, 1)],
)
def test_a_saved_lease_is_judged_as_of_its_saving(from_file, namespace, later, free):
    renewed = datetime(2024, 1, 1, tzinfo=UTC)
    spec = {"renewTime": renewed.isoformat(), "leaseDurationSeconds": 600}
    lease = {"kind": "Lease", "metadata": {"name": "h", "namespace": namespace}, "spec": spec}
    found = from_file([fleets.busy_host("h", 1, []), lease], saved_at=renewed.timestamp() + later)
    assert found["models"][0]["gpus"]["free"] == free


def test_types_are_counted_apart_and_can_be_filtered(from_file):
    def host(name, zone, kind, label, free):
        card = fleets.vgpu_card({kind: free})
        card["slots"][0]["label"] = label
        return fleets.hypervisor(name, [card, fleets.whole_card()], zone=zone)

    fleet = [
        host("a", "x", "nvidia-743", "NVIDIA A2-1Q", 16),
        host("b", "y", "nvidia-746", "NVIDIA A2-4Q", 4),
    ]

    def free(*filters):
        rows = from_file(fleet, *filters)["models"]
        return [(row["gpus"]["free"], [each["free"] for each in row["vgpuTypes"]]) for row in rows]

    assert free() == [(2, []), (2, [16, 4])]
    assert free("--type", "4q") == free("--type", "nvidia-746") == [(1, [4])]
    assert free("--zone", "x", "--model", "a2") == [(1, [16])]
    assert free("--model", "A10") == []
    assert [(row["zone"], row["gpus"]["free"]) for row in from_file(fleet)["zones"]][::2] == [
        ("x", 1),
        ("y", 1),
    ]
