import time

from lab import hosts
from lab.waiting import until


def test_withdraw_takes_back_the_agents_work_and_no_more(cloud, kubernetes, placement, agent, name):
    path = kubernetes.path(name)
    kubernetes.merge(path, {"spec": {"customTraits": ["CUSTOM_RACK_7"]}})
    kubernetes.merge(f"{path}/status", {"status": {"serviceId": "s"}})
    agent.json("sync")
    placement.set_traits(name, hosts.MIXED_TRAITS | {"CUSTOM_RACK_7"})
    tree, writes = placement.totals(name), cloud.writes()

    foretold = agent.json("withdraw", "--dry-run")["changes"]
    assert cloud.writes() == writes
    assert agent.json("withdraw")["changes"] == foretold

    hypervisor = kubernetes.hypervisor(name)
    assert hypervisor["spec"] == {"customTraits": ["CUSTOM_RACK_7"]}
    assert hypervisor["status"] == {"serviceId": "s"}
    assert set().union(*map(placement.traits, placement.names(name))) == {"CUSTOM_RACK_7"}
    assert placement.totals(name) == tree
    assert agent.json("withdraw")["changes"] == []


def test_withdraw_works_on_the_deployed_crd(kubernetes, deployed, agent):
    agent.json("sync")
    agent.json("withdraw")
    hypervisor = kubernetes.get(deployed)
    assert hypervisor["spec"]["customTraits"] == []
    assert not hypervisor.get("status", {}).get("conditions")


def test_status_that_another_manager_has_touched_goes_too(kubernetes, agent, name):
    agent.json("sync")
    status = kubernetes.hypervisor(name)["status"]
    status["conditions"][0]["message"] = "edited"
    edit = {"gpuDevices": [], "conditions": status["conditions"]}
    kubernetes.merge(kubernetes.path(name) + "/status", {"status": edit})
    agent.json("withdraw")
    assert not any(kubernetes.hypervisor(name).get("status", {}).values())


def test_providers_go_on_request_unless_they_are_in_use(placement, agent, name):
    agent.json("sync")
    allocation = placement.allocate(f"{name}_pci_0000_17_00_4", VGPU=1)
    assert "in use" in agent.command("withdraw", "--providers").stderr
    assert placement.totals(name) == {"pci_0000_17_00_4": {"VGPU": 1}}
    placement.call("DELETE", allocation)
    agent.json("withdraw", "--providers")
    assert placement.names(name) == []


def test_a_running_service_does_not_put_it_back(cloud, placement, agent, name):
    agent.configure(discovery={"interval": 0.2})
    with agent.running():
        cloud.wait_until_synced(name)
        agent.json("withdraw")
        until(lambda: agent.log().count("Withdrawn") == 3)
        time.sleep(0.5)
        assert (placement.traits(name), cloud.conditions(name)) == (set(), {})
        agent.json("sync")
        cloud.wait_until_synced(name)
        assert placement.traits(name) == hosts.MIXED_TRAITS


def test_no_provider_goes_from_a_tree_that_nova_has_taken_over(placement, agent, name):
    agent.json("sync")
    placement.put(name, "inventories", {"VCPU": {"total": 64}})
    tree = placement.totals(name)
    assert "Nova owns" in agent.command("withdraw", "--providers").stderr
    assert placement.totals(name) == tree


def test_a_closed_provider_is_reopened_only_by_force(placement, agent, remove_for_good, name):
    card = f"{name}_0000:B1:00.0"
    agent.configure(nova={"version": "2025.2"})
    agent.json("sync")
    placement.allocate(card, CUSTOM_PCI_10DE_20F1=1)
    remove_for_good("0000:b1:00.0")
    assert f"stay out of scheduling: {card}" in agent.command("withdraw").stderr
    assert f"{card} is on offer again" in agent.command("withdraw", "--force").stderr
    assert placement.inventories(card)["CUSTOM_PCI_10DE_20F1"]["reserved"] == 0
