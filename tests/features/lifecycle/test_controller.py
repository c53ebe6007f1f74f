"""The service answers the Hypervisor and its Evictions."""

import json
import re
import subprocess
import sys
import time

import pytest

from lab import guests, hosts, mdev_driver, paths
from lab.agent import settings_of
from lab.servers.kubernetes import CRDS
from lab.waiting import until
from node_agent.clients.informer import Informer
from node_agent.clients.kubernetes import KubernetesApi
from node_agent.features.fleet.policy.hypervisors import ZONE_LABEL
from node_agent.model.hypervisor import DEPLOYED_GROUP

pytestmark = pytest.mark.slow

ONE = "0000:b1:00.0"


@pytest.fixture(autouse=True)
def neighbour(cloud, agent, mixed, name, tmp_path):
    """The two are alone in their zone, and no resync comes in time to help."""
    other = cloud.enrol(tmp_path / "other", f"{name}-b", hosts.mixed_server(tmp_path / "b").root)
    for each in (agent, other):
        each.set_guests()
        each.configure(discovery={"interval": 3600})
        labels = {"metadata": {"labels": {ZONE_LABEL: name}}}
        cloud.kubernetes.merge(cloud.kubernetes.path(each.name), labels)
    with mdev_driver.running(mixed):
        yield other


def conditions(kubernetes, path):
    return {
        each["type"]: each for each in kubernetes.get(path).get("status", {}).get("conditions", ())
    }


def set_condition(kubernetes, path, kind, status, reason):
    current = kubernetes.get(path)
    condition = {"type": kind, "status": status, "reason": reason, "message": ""}
    body = {"apiVersion": current["apiVersion"], "kind": current["kind"]}
    body["status"] = {"conditions": [condition | {"lastTransitionTime": "2026-12-25T08:00:00Z"}]}
    kubernetes.apply(f"{path}/status", body, "operator")


def test_from_onboarding_to_termination(cloud, kubernetes, placement, agent, neighbour, name):
    def reason(kind):
        return cloud.conditions(name).get(kind, {}).get("reason")

    path = kubernetes.path(name)
    with agent.running():
        cloud.wait_until_synced(name)
        set_condition(kubernetes, path, "Onboarding", "True", "Testing")
        until(lambda: reason("GPUOnboarded") == "Passed")
        set_condition(kubernetes, path, "Onboarding", "False", "Succeeded")

    agent.set_guests(guests.domain("whole", ONE), guests.domain("plain"))
    neighbour.json("sync")
    with agent.running():
        kubernetes.merge(path, {"spec": {"maintenance": "auto"}})
        until(lambda: reason("GPUEvictable") == "StopStartRequired")
        kubernetes.merge(path, {"spec": {"maintenance": ""}})
        until(lambda: reason("GPUEvictable") is None)
        kubernetes.merge(path, {"spec": {"maintenance": "termination"}})
        until(lambda: reason("GPUDecommissioned") == "GuestsHoldGpus")
        time.sleep(1.5)
        writes = cloud.writes()
        agent.hang_up()
        time.sleep(1)
        assert (cloud.writes(), len(placement.names(name))) == (writes, 7)

    agent.set_guests()
    with agent.running():
        until(lambda: reason("GPUDecommissioned") == "Decommissioned")
        until(lambda: reason("GPUEvictable") == "NoGuests")
    assert (placement.names(name), reason("GPUOnboarded")) == ([], None)
    assert kubernetes.hypervisor(name)["spec"]["customTraits"] == []
    assert "Traceback" not in agent.log()


def test_an_eviction_lists_who_must_stop_even_after_the_server_restarts(
    cloud, kubernetes, agent, neighbour, name
):
    agent.set_guests(guests.domain("whole", ONE), guests.domain("plain"))
    neighbour.json("sync")
    with agent.running():
        cloud.wait_until_synced(name)
        with kubernetes.stopped():
            pass
        foreign, own = (
            kubernetes.evict(f"{name}-x", "elsewhere"),
            kubernetes.evict(f"{name}-y", name),
        )
        set_condition(kubernetes, own, "Evicting", "True", "Running")
        message = until(lambda: conditions(kubernetes, own).get("GPUStopStartRequired"), 60)[
            "message"
        ]
        assert [guests.guest_id(each) in message for each in ("whole", "plain")] == [True, False]
        assert (len(conditions(kubernetes, own)), conditions(kubernetes, foreign)) == (3, {})
        until(lambda: "GPUEvictable" in cloud.conditions(name))
        set_condition(kubernetes, own, "Evicting", "False", "Succeeded")
        until(lambda: "GPUEvictable" not in cloud.conditions(name))
        kubernetes.merge(kubernetes.path(name), {"spec": {"maintenance": "termination"}})
        until(lambda: "GPUDecommissioned" in cloud.conditions(name), 60)


def test_the_deployed_eviction_crd(shared, kubernetes, agent, deployed, name):
    kubernetes.install((shared / "schemas/kvm.cloud.sap_evictions.yaml").read_text())
    agent.set_guests(guests.domain("whole", ONE))
    try:
        with agent.running():
            own = kubernetes.evict(name, name, DEPLOYED_GROUP)
            verdict = until(lambda: conditions(kubernetes, own).get("GPUEvictable"))
        assert (verdict["status"], verdict["reason"]) == ("False", "NoDestination")
    finally:
        kubernetes.call("DELETE", f"{CRDS}/evictions.{DEPLOYED_GROUP}")


def test_a_watch_whose_version_has_expired_lists_again(kubernetes, agent, name):
    class Expired(Informer):
        lists = 0

        def _list(self, path):
            self.lists += 1
            version = super()._list(path)
            if self.lists == 1:
                kubernetes.merge(f"{path}/{name}", {"spec": {"version": "missed"}})
            return "1" if self.lists == 1 else version

    api = KubernetesApi(settings_of(agent.config).kubernetes)
    selectors = (f"metadata.name={name}",)
    informer = Expired(api, kubernetes.path, selectors, lambda each: each["spec"], lambda: None)
    informer.start("test")
    until(lambda: informer.objects == {name: {"version": "missed"}})
    assert informer.lists == 2


def test_the_manuals_example_controller(cloud, placement, agent, neighbour, name, tmp_path):
    (code,) = re.findall(
        r"```python\n(.*?)```", (paths.PROJECT / "docs/reference/api.md").read_text(), re.S
    )
    agent.configure(api={"socket": tmp_path / "s"})
    agent.set_guests(guests.domain("whole", ONE))
    neighbour.json("sync")
    with agent.running():
        command = [sys.executable, "-u", "-c", code, "s"]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as example:
            try:
                assert example.stdout.readline() == "onboarded\n"
                assert f"cold to {name}-b" in example.stdout.readline()
                agent.set_guests()
                assert example.wait(60) == 0
            finally:
                example.kill()
    assert (placement.names(name), cloud.conditions(name)["GPUDecommissioned"]["status"]) == (
        [],
        "True",
    )


def test_a_card_is_fenced_until_it_passes_and_only_while_the_host_is_onboarding(
    cloud, kubernetes, placement, agent, mixed, name
):
    def sources():
        return {address: each["sources"] for address, each in cloud.fences(name).items()}

    path, everything = kubernetes.path(name), ["0000:17:00.0", ONE, "0000:ca:00.0"]
    set_condition(kubernetes, path, "Onboarding", "False", "Succeeded")
    agent.json("sync")
    assert sources() == {}
    set_condition(kubernetes, path, "Onboarding", "True", "Initial")
    agent.json("sync")
    assert sources() == {each: ["onboarding"] for each in everything}
    assert placement.candidates(name, "VGPU:1") == []

    (mixed.path(ONE) / "iommu_group").unlink()
    with agent.running():
        until(lambda: cloud.conditions(name)["GPUOnboarded"]["reason"] == "ChecksFailed")
        until(lambda: list(sources()) == [ONE] and placement.candidates(name, "VGPU:1"))
        assert "failed the onboarding check iommu" in cloud.fences(name)[ONE]["reason"]
        time.sleep(1.5)
        writes = cloud.writes()
        agent.hang_up()
        time.sleep(1.5)
        assert cloud.writes() == writes
        set_condition(kubernetes, path, "Onboarding", "False", "Succeeded")
        until(lambda: "onboarding" not in sources().get(ONE, ()))


@pytest.mark.parametrize("fence_holds", [True, False])
def test_beside_nova_a_device_is_tested_only_behind_the_fence(
    kubernetes, placement, beside_nova, name, tmp_path, fence_holds
):
    conf = "[devices]\nenabled_mdev_types = nvidia-746\n"
    (tmp_path / "nova.conf").write_text(conf)
    beside_nova.configure(nova={"config_files": tmp_path / "nova.conf"})
    placement.create(name, VCPU=8)
    placement.create(f"{name}_pci_0000_17_00_5", name, VGPU=1)
    if not fence_holds:
        beside_nova.configure(placement={"enabled": False})
    set_condition(kubernetes, kubernetes.path(name), "Onboarding", "True", "Testing")
    checks = json.loads(beside_nova.command("onboard", "--format", "json").stdout)["checks"]
    test = next(each for each in checks if each["name"] == "mdev_test")
    assert test["result"] == ("pass" if fence_holds else "skip"), test
