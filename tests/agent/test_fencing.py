"""Fences on real Placement, by command and by fault, without the service."""

import json

import pytest

from lab import faults, hosts
from node_agent.model.hypervisor import FENCE_ANNOTATION

A2, ONE, TWO = "0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0"
A100, UNHEALTHY = "CUSTOM_PCI_10DE_20F1", "CUSTOM_GPU_UNHEALTHY"


@pytest.fixture(params=["agent", "nova"])
def owner(request, placement, agent, name):
    if request.param == "nova":
        placement.create(name, VCPU=64)
        for address in (ONE, TWO):
            traits = ["COMPUTE_MANAGED_PCI_DEVICE"]
            placement.create(f"{name}_{address.upper()}", name, traits, **{A100: 1})
        for function in (4, 5, 6, 7):
            placement.create(f"{name}_pci_0000_17_00_{function}", name, VGPU=1)
    agent.configure(placement={"owner": request.param}, health={"grace": 0, "hold_down": 0})
    agent.json("sync")
    return request.param


@pytest.fixture
def card(name):
    return f"{name}_{ONE.upper()}"


@pytest.fixture
def offered(placement, name):
    """How many vGPU providers and whole cards an ordinary flavor could land on."""
    return lambda: tuple(len(placement.candidates(name, f"{kind}:1")) for kind in ("VGPU", A100))


def reserve(placement, provider, amount):
    placement.put(provider, "inventories", {A100: {"total": 1, "reserved": amount}})


def test_a_fence_takes_one_card_with_all_its_vfs(cloud, owner, agent, offered, name):
    made = agent.json("fence", "17:00.5", "--reason", "fan\n\x1b[31m")["fence"]
    assert (made["effective"], made["reason"], offered()) == (True, "fan ?[31m", (0, 2))
    assert made["method"] == {"agent": "reserved", "nova": "allocation"}[owner]
    assert cloud.fences(name) == {A2: made}
    assert (cloud.gpu(name, A2)["fenced"], cloud.gpu(name, A2)["health"]) == (True, "Healthy")
    assert agent.json("sync")["changes"] == []

    agent.json("unfence", A2)
    assert (offered(), cloud.fences(name)) == ((4, 2), {})
    assert [each["reason"] for each in cloud.events(name)] == ["GPUFenced", "GPUUnfenced"]
    assert agent.command("unfence", A2).returncode == 1


def test_a_vanished_gpu_is_closed_and_listed_until_it_is_forgotten(
    cloud, placement, owner, agent, mixed, name
):
    mixed.remove(A2)
    agent.json("sync")
    assert placement.candidates(name, "VGPU:1") == []
    listed = cloud.gpu(name, A2)
    assert (listed["model"], listed["health"], listed["healthReason"]) == (
        "A2",
        "Unhealthy",
        "DeviceGone",
    )
    assert agent.json("discover")["gpuDevices"][0] == listed
    assert cloud.conditions(name)["GPUHealthy"]["status"] == "False"
    assert "GPU_UNHEALTHY" in [each["code"] for each in agent.findings()]
    assert agent.command("unfence", "--force", A2).returncode == 1

    agent.json("forget", A2)
    assert (cloud.gpu(name, A2), placement.candidates(name, "VGPU:1")) == ({}, [])
    assert cloud.conditions(name)["GPUHealthy"]["status"] == "True"

    vfs = hosts.add_a2(mixed, A2)
    mixed.add_mdev(vfs[0], "nvidia-746")
    agent.json("sync")
    assert len(placement.candidates(name, "VGPU:1", required=f"!{UNHEALTHY}")) == 4


def test_anothers_reservation_outlasts_a_fence_until_force(placement, owner, agent, offered, card):
    reserve(placement, card, 1)
    agent.json("fence", ONE, "--reason", "fan")
    done = agent.command("unfence", ONE)
    assert (done.returncode, offered()) == (1, (4, 1))
    assert "--force" in done.stderr
    agent.json("unfence", "--force", ONE)
    assert offered() == (4, 2)


def test_a_reservation_that_wins_the_race_is_not_the_agents(
    placement, owner, agent, proxy, offered, card
):
    def race(method, path):
        if method == "PUT" and path.endswith("inventories"):
            proxy.before = lambda *_: None
            reserve(placement, card, 1)

    proxy.before = race
    agent.json("fence", ONE, "--reason", "fan")
    assert (agent.command("unfence", ONE).returncode, offered()) == (1, (4, 1))


def test_a_lost_answer_neither_strands_a_fence_nor_frees_anothers(
    placement, owner, agent, proxy, offered, card
):
    def with_a_lost_answer(*command):
        proxy.after = lambda method, path: 503 if method == "PUT" else None
        assert agent.command(*command).returncode == 3
        proxy.after = lambda *_: None

    with_a_lost_answer("fence", ONE, "--reason", "fan")
    with_a_lost_answer("unfence", ONE)
    assert offered() == (4, 2)
    reserve(placement, card, 1)
    agent.json("sync")
    assert offered() == (4, 1)


@pytest.mark.parametrize("owner", ["nova"], indirect=True)
def test_a_one_time_use_card_is_released_only_by_force(
    placement, owner, agent, mixed, offered, card
):
    placement.set_traits(card, placement.traits(card) | {"HW_PCI_ONE_TIME_USE"})
    faults.fall_off_bus(mixed, ONE)
    agent.json("sync")
    faults.answer_again(mixed, ONE)
    assert "cleaning" in agent.json("sync")["warnings"][0]
    assert offered() == (4, 1)
    agent.json("unfence", "--force", ONE)
    assert (offered(), agent.json("sync")["warnings"]) == ((4, 2), [])


def test_a_guests_allocation_stays_and_only_force_withdraws_the_fences(
    placement, owner, agent, offered, card
):
    allocation = placement.allocate(card, **{A100: 1})
    for address in (A2, ONE, TWO):
        agent.json("fence", address, "--reason", "fan")
    assert placement.get(allocation)["allocations"]
    assert "withdraw --force" in agent.json("withdraw")["warnings"][0]
    assert (offered(), agent.json("withdraw")["changes"]) == ((0, 0), [])
    agent.json("withdraw", "--force")
    assert offered() == (4, 1)
    assert "withdrawn" in agent.command("fence", A2, "--reason", "fan").stderr


def test_a_fence_without_a_provider_says_so_and_works_once_there_is_one(
    cloud, placement, beside_nova, name, card
):
    placement.create(name, VCPU=64)
    done = beside_nova.command("fence", ONE, "--reason", "fan")
    assert (done.returncode, cloud.fences(name)[ONE]["effective"]) == (1, False)
    assert "report_in_placement" in done.stderr
    placement.create(card, name, **{A100: 1})
    beside_nova.json("sync")
    assert cloud.fences(name)[ONE]["effective"]
    assert placement.candidates(name, f"{A100}:1") == []


def test_degraded_and_report_only_stay_on_offer(cloud, agent, mixed, exporter, offered, name):
    agent.configure(health={"dcgm_url": exporter.url, "fencing": "report"})
    exporter.show(A2, GPU_TEMP=91)
    faults.log_xid(mixed, ONE, 48)
    agent.json("sync")
    assert [cloud.gpu(name, each)["health"] for each in (A2, ONE)] == ["Degraded", "Unhealthy"]
    assert (offered(), cloud.fences(name)[ONE]["dependsOn"]) == (
        (4, 2),
        "[health] fencing is report.",
    )
    exporter.show(A2, GPU_TEMP=93)
    assert agent.json("sync")["changes"] == []


def test_the_annotation_holds_while_the_hypervisor_cannot_be_read(kubernetes, agent, offered, name):
    kubernetes.annotate(name, FENCE_ANNOTATION, json.dumps({ONE: "fan", "0000:99:00.0": "?"}))
    assert "0000:99:00.0, which is no GPU" in agent.json("sync")["warnings"][0]
    assert FENCE_ANNOTATION in agent.command("unfence", ONE).stderr
    kubernetes.call("DELETE", kubernetes.path(name))
    agent.command("sync")
    assert offered() == (4, 1)


def test_bad_input_and_dry_runs_change_nothing(cloud, agent):
    agent.json("sync")
    writes, state = cloud.writes(), (agent.state_path / "state.json").read_bytes()
    for status, hint, *command in (
        (2, "not a PCI address", "fence", "gpu0", "--reason", "fan"),
        (2, ONE, "fence", "0000:02:00.0", "--reason", "fan"),
        (2, "reason is empty", "fence", ONE, "--reason", " "),
        (1, "still in this host", "forget", ONE),
        (0, "reserved 1", "fence", ONE, "--reason", "fan", "--dry-run"),
    ):
        done = agent.command(*command)
        assert (done.returncode, hint in done.stdout + done.stderr) == (status, True), done
    assert (cloud.writes(), (agent.state_path / "state.json").read_bytes()) == (writes, state)


def test_unfence_accepts_no_fault_that_nobody_has_seen(agent, exporter, offered):
    agent.configure(health={"dcgm_url": exporter.url})
    agent.json("fence", ONE, "--reason", "fan")
    exporter.show(ONE, ECC_DBE_VOL_TOTAL=3)
    done = agent.command("unfence", ONE, "--clear-faults")
    assert (done.returncode, "double-bit" in done.stderr, offered()) == (1, True, (4, 1))
    assert "Cleared: DoubleBitEcc" in agent.json("unfence", ONE, "--clear-faults")["message"]
    assert offered() == (4, 2)
