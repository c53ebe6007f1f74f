import json

import pytest
import yaml

from lab import agent as node_agent
from lab import hosts
from lab.waiting import until
from node_agent.model.hypervisor import DEPLOYED_GROUP, DOCUMENTED_GROUP
from node_agent.publish.hypervisor.custom_traits import NODE_ANNOTATION

READY = {
    "type": "Ready",
    "status": "True",
    "reason": "Ready",
    "message": "",
    "lastTransitionTime": "2026-01-01T00:00:00Z",
}


def condition(hypervisor, kind):
    return next(each for each in hypervisor["status"]["conditions"] if each["type"] == kind)


def patch_deployed_crd(kubernetes):
    patch = node_agent.output("generate", "crd-patch")
    kubernetes.kubectl("patch", "crd", f"hypervisors.{DEPLOYED_GROUP}", "--type=json", "-p", patch)
    until(
        lambda: "gpuDevices" in json.dumps(kubernetes.get(f"/openapi/v3/apis/{DEPLOYED_GROUP}/v1"))
    )


def test_sync_publishes_what_discover_finds_and_then_writes_no_more(cloud, kubernetes, agent, name):
    assert agent.json("sync")["changes"]
    hypervisor, found = kubernetes.hypervisor(name), agent.json("discover")

    assert hypervisor["status"]["gpuDevices"] == found["gpuDevices"]
    assert found["gpu"].items() <= hypervisor["status"]["gpu"].items()
    assert hypervisor["status"]["domainCapabilities"] == {
        "supportedDevices": ["vgpu", "pci-passthrough"]
    }
    assert hypervisor["spec"]["customTraits"] == sorted(hosts.MIXED_TRAITS)
    assert {each["status"] for each in hypervisor["status"]["conditions"]} == {"True"}
    row = kubernetes.kubectl("get", "hv", name, "--no-headers")
    assert (
        " ".join(row.split()[1:-1])
        == "3 0 0 0 2x NVIDIA A100 40GB, 1x NVIDIA A2 Healthy True Synced Passed"
    )

    writes = cloud.writes()
    assert agent.json("sync")["changes"] == []
    assert cloud.writes() == writes


def test_a_dry_run_foretells_the_changes_and_writes_nothing(cloud, agent):
    writes = cloud.writes()
    foretold = agent.json("sync", "--dry-run")["changes"]
    assert cloud.writes() == writes
    assert not agent.state_path.exists()
    assert foretold == agent.json("sync")["changes"]


def test_other_writers_fields_conditions_and_traits_survive(
    kubernetes, agent, remove_for_good, name
):
    path = kubernetes.path(name)
    theirs = ["CUSTOM_ZONE_B", "CUSTOM_NVIDIA_A2"]
    kubernetes.merge(path, {"spec": {"customTraits": theirs, "reboot": True}})
    kubernetes.merge(f"{path}/status", {"status": {"conditions": [READY], "serviceId": "s"}})

    agent.json("sync")
    traits = kubernetes.hypervisor(name)["spec"]["customTraits"]
    assert traits == sorted(hosts.MIXED_TRAITS | set(theirs))
    remove_for_good("0000:17:00.0", "0000:b1:00.0", "0000:ca:00.0")

    hypervisor = kubernetes.hypervisor(name)
    assert hypervisor["spec"] == {"customTraits": sorted(theirs), "reboot": True}
    assert hypervisor["status"]["gpuDevices"] == []
    assert (condition(hypervisor, "Ready"), hypervisor["status"]["serviceId"]) == (READY, "s")


def test_drift_is_repaired_and_transition_times_stand(kubernetes, agent, name):
    agent.json("sync")
    path, before = kubernetes.path(name), kubernetes.hypervisor(name)
    aged = [
        each | {"lastTransitionTime": "2026-01-01T00:00:00Z"}
        for each in before["status"]["conditions"]
    ]
    kubernetes.merge(path, {"spec": {"customTraits": []}})
    drift = {"gpuDevices": [], "gpu": {"extra": 1}, "conditions": aged}
    kubernetes.merge(f"{path}/status", {"status": drift})

    agent.json("sync")

    after = kubernetes.hypervisor(name)
    assert (after["spec"], after["status"]) == (
        before["spec"],
        before["status"] | {"conditions": aged},
    )


def test_an_unreadable_gpu_stays_listed_and_keeps_its_provider(cloud, agent, mixed, name):
    agent.json("sync")
    tree = cloud.placement.totals(name)
    mixed.write("0000:17:00.0", vendor="?")

    agent.json("sync")

    hypervisor = cloud.kubernetes.hypervisor(name)
    assert [gpu["health"] for gpu in hypervisor["status"]["gpuDevices"]][:2] == [
        "Unknown",
        "Healthy",
    ]
    assert condition(hypervisor, "GPUDiscovered")["reason"] == "DeviceUnreadable"
    assert cloud.placement.totals(name) == tree
    assert cloud.placement.traits(name) == hosts.MIXED_TRAITS


def test_the_deployed_crd_gets_the_rest_and_a_remedy_until_it_is_patched(
    cloud, kubernetes, deployed, agent, name
):
    capabilities = {"supportedDevices": ["video"], "hypervisorType": "ch"}
    kubernetes.merge(f"{deployed}/status", {"status": {"domainCapabilities": capabilities}})
    theirs = kubernetes.get(deployed)["status"]["domainCapabilities"]

    assert "crd-patch" in agent.json("sync")["warnings"][0]
    pruned = kubernetes.get(deployed)
    assert "gpuDevices" not in pruned["status"]
    assert pruned["spec"]["customTraits"] == sorted(hosts.MIXED_TRAITS)
    assert condition(pruned, "GPUDiscovered")["status"] == "True"
    assert "generate crd-patch" in condition(pruned, "GPUHypervisorSynced")["message"]
    assert "status" not in kubernetes.hypervisor(name, DOCUMENTED_GROUP)
    writes = cloud.writes()
    assert agent.json("sync")["changes"] == []
    assert cloud.writes() == writes

    patch_deployed_crd(kubernetes)
    patch_deployed_crd(kubernetes)
    agent.json("sync")
    patched = kubernetes.get(deployed)
    assert patched["status"]["gpuDevices"] == agent.json("discover")["gpuDevices"]
    assert patched["status"]["domainCapabilities"] == theirs
    assert condition(patched, "GPUHypervisorSynced")["status"] == "True"


def test_the_service_follows_a_crd_that_is_patched_and_then_reverted(
    shared, kubernetes, deployed, agent, mixed
):
    def reason():
        listed = kubernetes.get(deployed).get("status", {}).get("conditions", ())
        return next((c["reason"] for c in listed if c["type"] == "GPUHypervisorSynced"), None)

    agent.configure(discovery={"interval": 0.3})
    with agent.running():
        until(lambda: reason() == "CRDOutdated")
        patch_deployed_crd(kubernetes)
        until(lambda: reason() == "Synced")
        assert len(kubernetes.get(deployed)["status"]["gpuDevices"]) == 3
        kubernetes.install((shared / "schemas/kvm.cloud.sap_hypervisors.yaml").read_text())
        until(lambda: reason() == "CRDOutdated")


def test_an_older_crd_without_a_nested_field_gets_the_rest(kubernetes, agent, name):
    stream = node_agent.output("generate", "crd")
    older = next(yaml.safe_load_all(stream))
    status = older["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    del status["properties"]["gpuDevices"]["items"]["properties"]["vgpuTypes"]

    def declared():
        return "vgpuTypes" in json.dumps(kubernetes.get(f"/openapi/v3/apis/{DOCUMENTED_GROUP}/v1"))

    kubernetes.install(yaml.safe_dump(older))
    try:
        until(lambda: not declared())
        assert "status.gpuDevices[].vgpuTypes" in agent.json("sync")["warnings"][0]
        assert len(kubernetes.hypervisor(name)["status"]["gpuDevices"]) == 3
    finally:
        kubernetes.install(stream)
        until(declared)


def test_api_group_chooses_between_the_two(kubernetes, deployed, agent, name):
    agent.configure(kubernetes={"api_group": DOCUMENTED_GROUP})
    agent.json("sync")
    assert kubernetes.hypervisor(name)["status"]["gpuDevices"]
    assert "conditions" not in kubernetes.get(deployed).get("status", {})


def test_a_terminating_spec_is_left_alone(kubernetes, placement, deployed, agent, name):
    kubernetes.merge(deployed, {"spec": {"maintenance": "termination"}})
    agent.json("sync")
    hypervisor = kubernetes.get(deployed)
    assert hypervisor["spec"]["customTraits"] == []
    assert "termination" in condition(hypervisor, "GPUHypervisorSynced")["message"]
    assert placement.names(name) == []


def test_no_trait_reaches_the_deployed_operator_without_placement(kubernetes, deployed, agent):
    agent.configure(placement={"enabled": False})
    agent.json("sync")
    assert kubernetes.get(deployed)["spec"]["customTraits"] == []


def test_the_nodes_annotation_is_not_fought(kubernetes, agent, name):
    metadata = {"name": name, "annotations": {NODE_ANNOTATION: "CUSTOM_Z, CUSTOM_A"}}
    kubernetes.call("POST", "/api/v1/nodes", {"metadata": metadata})
    kubernetes.merge(kubernetes.path(name), {"spec": {"customTraits": ["CUSTOM_Z", "CUSTOM_A"]}})

    agent.json("sync")

    hypervisor = kubernetes.hypervisor(name)
    needed = ",".join(sorted(hosts.MIXED_TRAITS | {"CUSTOM_A", "CUSTOM_Z"}))
    assert hypervisor["spec"]["customTraits"] == ["CUSTOM_Z", "CUSTOM_A"]
    assert condition(hypervisor, "GPUHypervisorSynced")["message"].endswith(f"={needed}")


def test_a_trait_added_between_the_read_and_the_write_survives(kubernetes, agent, proxy, name):
    def race(*_):
        kubernetes.merge(kubernetes.path(name), {"spec": {"customTraits": ["CUSTOM_RACER"]}})

    proxy.before = race
    agent.json("sync")
    traits = kubernetes.hypervisor(name)["spec"]["customTraits"]
    assert traits == sorted(hosts.MIXED_TRAITS | {"CUSTOM_RACER"})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "There is no Hypervisor"), ({"api_group": DEPLOYED_GROUP}, "generate crd")],
)
def test_a_missing_object_or_crd_is_named_and_placement_still_syncs(
    kubernetes, placement, agent, name, settings, expected
):
    kubernetes.call("DELETE", kubernetes.path(name))
    agent.configure(kubernetes=settings)
    done = agent.command("sync")
    assert done.returncode == 1
    assert expected in done.stderr
    assert placement.traits(name) == hosts.MIXED_TRAITS


def test_a_wrong_token_is_bad_configuration(kubernetes, agent, tmp_path):
    wrong = tmp_path / "kubeconfig"
    wrong.write_text(kubernetes.kubeconfig.read_text().replace("token: ", "token: wrong"))
    agent.configure(kubernetes={"kubeconfig": wrong})
    done = agent.command("sync")
    assert done.returncode == 2
    assert "401" in done.stderr
