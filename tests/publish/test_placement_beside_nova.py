"""Tests of [placement] owner = nova. They play Nova's part in a real Placement."""

import pytest

from lab.hosts import MIXED_TRAITS
from node_agent.clients.failures import CONFLICT_ATTEMPTS

A2_TRAITS = {"CUSTOM_NVIDIA_A2", "CUSTOM_GPU_10DE_25B6"}


@pytest.fixture
def nova_tree(placement, beside_nova, name):
    placement.create(name, traits={"COMPUTE_NODE", "CUSTOM_RACK_7"}, VCPU=64)
    placement.create(f"{name}_pci_0000_17_00_4", name, VGPU=1)
    managed = {"COMPUTE_MANAGED_PCI_DEVICE"}
    placement.create(f"{name}_0000:B1:00.0", name, managed, CUSTOM_PCI_10DE_20F1=1)
    return placement.totals(name)


def test_it_waits_for_novas_root_and_creates_only_trait_names(cloud, placement, beside_nova, name):
    assert "nova-compute creates it" in beside_nova.json("sync")["warnings"][0]
    assert placement.names(name) == []
    assert cloud.conditions(name)["GPUPlacementSynced"]["reason"] == "WaitingForNova"
    assert MIXED_TRAITS | {"CUSTOM_GPU_UNHEALTHY"} <= set(placement.get("/traits")["traits"])


def test_it_keeps_traits_and_touches_nothing_else(
    placement, beside_nova, nova_tree, remove_for_good, name
):
    theirs = {"COMPUTE_NODE", "CUSTOM_RACK_7"}
    beside_nova.json("sync")

    assert placement.traits(name) == MIXED_TRAITS | theirs
    assert placement.traits(f"{name}_pci_0000_17_00_4") == A2_TRAITS
    assert placement.traits(f"{name}_0000:B1:00.0") == {"COMPUTE_MANAGED_PCI_DEVICE"}
    assert beside_nova.json("sync")["changes"] == []

    remove_for_good("0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0")
    assert placement.traits(name) == theirs
    assert placement.traits(f"{name}_pci_0000_17_00_4") == set()
    assert placement.totals(name) == nova_tree


def test_a_child_that_nova_makes_anew_gets_its_traits_again(
    placement, beside_nova, nova_tree, name
):
    child = f"{name}_pci_0000_17_00_4"
    beside_nova.json("sync")
    old = placement.find(child)["uuid"]
    placement.call("DELETE", placement.path(child))
    placement.create(child, name, VGPU=1)
    beside_nova.json("sync")
    assert placement.traits(child) == A2_TRAITS
    assert old not in (beside_nova.state_path / "state.json").read_text()


def test_a_trait_that_was_there_first_or_came_later_is_not_the_agents(
    placement, beside_nova, remove_for_good, name
):
    placement.create(name, traits={"CUSTOM_NVIDIA_A2"}, VCPU=64)
    beside_nova.json("sync")
    remove_for_good("0000:17:00.0")
    placement.set_traits(name, placement.traits(name) | {"CUSTOM_VGPU_CAPABLE"})
    beside_nova.json("withdraw")
    assert placement.traits(name) == {"CUSTOM_NVIDIA_A2", "CUSTOM_VGPU_CAPABLE"}


def test_the_hypervisor_id_wins_over_the_name(kubernetes, placement, beside_nova, name):
    placement.create(name, VCPU=64)
    uuid = placement.create(f"other-{name}", VCPU=64)
    kubernetes.merge(kubernetes.path(name) + "/status", {"status": {"hypervisorId": uuid}})
    beside_nova.json("sync")
    assert (placement.traits(f"other-{name}"), placement.traits(name)) == (MIXED_TRAITS, set())


@pytest.mark.parametrize(
    ("ours", "novas", "found"),
    [
        ("", ".example.org", True),
        (".example.org", "", True),
        (".example.org", ".example.net", False),
    ],
)
def test_the_root_is_found_by_full_or_short_name(placement, beside_nova, name, ours, novas, found):
    placement.create(name + novas, VCPU=64)
    placement.create(f"{name}{novas}_pci_0000_17_00_4", name + novas, VGPU=1)
    placement.create(f"{name}0.example.org", VCPU=64)
    beside_nova.configure(placement={"root_provider": name + ours})
    beside_nova.json("sync")
    assert placement.traits(f"{name}{novas}_pci_0000_17_00_4") == (A2_TRAITS if found else set())


def test_two_roots_with_one_short_name_are_not_guessed_between(placement, beside_nova, name):
    for domain in ("example.org", "example.net"):
        placement.create(f"{name}.{domain}", VCPU=64)
    done = beside_nova.command("sync")
    assert done.returncode == 1
    assert "root_provider" in done.stderr


@pytest.mark.parametrize("races", [3, 100])
def test_generation_conflicts_are_retried_a_bounded_number_of_times(
    placement, beside_nova, proxy, name, races
):
    root, raced = placement.create(name, VCPU=64), set()

    def race(method, path):
        if (method, path) == ("PUT", f"/resource_providers/{root}/traits") and len(raced) < races:
            raced.add(f"CUSTOM_RACE_{len(raced)}")
            placement.set_traits(name, raced)

    proxy.before = race
    done = beside_nova.command("sync")

    wins = races < CONFLICT_ATTEMPTS
    assert (done.returncode, len(raced)) == ((0, races) if wins else (1, CONFLICT_ATTEMPTS))
    assert placement.traits(name) == raced | (MIXED_TRAITS if wins else set())
