"""The chart's Job and pod, from the Containerfile's image, on the second host of the real cloud."""

import pytest
import yaml

from lab.realcloud import pod
from lab.realcloud.cloud import LARGE_VGPU_FLAVOR, VGPU_FLAVOR, WHOLE_FLAVOR
from lab.realcloud.compute import LAYOUT
from node_agent.model.hypervisor import DEPLOYED_GROUP

pytestmark = pytest.mark.cloud

ENTRIES = yaml.safe_load(LAYOUT.replace("LAB-1Q", "LAB-2Q"))["layouts"]["lab"]
LARGE = {"version": 1, "layouts": {"lab": ENTRIES}}


@pytest.fixture(scope="module", autouse=True)
def without_the_charts_policy_afterwards(real_cloud):
    """The lab's agents under systemd share a token that names no node, which the policy refuses."""
    yield
    binding = "validatingadmissionpolicybinding/node-agent-own-objects"
    real_cloud.kubernetes.kubectl("delete", binding, "--ignore-not-found")


@pytest.fixture
def hv2(real_cloud, shared):
    host = real_cloud.hosts[1]
    earlier = host.nova_errors()
    yield host
    assert host.nova_errors()[len(earlier) :] == []


def condition(cloud, host, kind):
    status = cloud.kubernetes.hypervisor(host.name, DEPLOYED_GROUP).get("status", {})
    return next((found for found in status.get("conditions", ()) if found["type"] == kind), {})


def test_the_job_patches_the_crd_and_a_pod_that_may_not_clean_says_so_at_once(
    real_cloud, hv2, shared
):
    cluster = real_cloud.kubernetes
    real_cloud.hosts[0].run("systemctl stop node-agent nova-compute")
    hv2.run("systemctl stop node-agent")
    cluster.install((shared / "schemas/kvm.cloud.sap_hypervisors.yaml").read_text())
    cluster.create_hypervisor(hv2.name, DEPLOYED_GROUP)
    pod.join_cluster(real_cloud, hv2)
    pod.install_chart(real_cloud)
    audit = hv2.wait(lambda: condition(real_cloud, hv2, "GPUAuditPassed"))
    assert (audit["reason"], "component privileged" in audit["message"]) == (
        "SERVICE_NOT_PERMITTED",
        True,
    )
    assert len(cluster.hypervisor(hv2.name, DEPLOYED_GROUP)["status"]["gpuDevices"]) == 6


def test_the_privileged_pod_cleans_a_card_for_the_next_tenant(real_cloud, hv2):
    servers = real_cloud.servers
    pod.install_chart(real_cloud, components=["privileged"])
    hv2.wait(lambda: condition(real_cloud, hv2, "GPUAuditPassed")["status"] == "True")
    cards = hv2.hostdevs(servers.named("whole"))[0]
    servers.delete(servers.named("whole"))
    hv2.wait(lambda: real_cloud.offered(hv2).issuperset(cards), 400)
    for card in cards:
        hv2.wait(lambda card=card: f"{card} was reset by" in pod.log(hv2))
    assert len(hv2.hostdevs(servers.boot(WHOLE_FLAVOR, "next", hv2.name))[0]) == 1


def test_the_pod_follows_a_new_layout_and_brings_nova_along(real_cloud, hv2):
    def mdev_types():
        return hv2.output(
            "for t in /sys/bus/mdev/devices/*/mdev_type; do cat $t/name; done"
        ).split()

    real_cloud.servers.delete(real_cloud.servers.named("other mdev"))
    pod.install_chart(real_cloud, layout=LARGE, components=["nova"])
    hv2.wait(lambda: mdev_types() == ["LAB-2Q"] * 4, 400)
    hv2.wait(lambda: condition(real_cloud, hv2, "GPULayoutApplied").get("status") == "True", 900)
    assert len(hv2.hostdevs(real_cloud.servers.boot(LARGE_VGPU_FLAVOR, "large", hv2.name))[1]) == 1
    assert "Traceback" not in pod.log(hv2)


def test_the_cron_job_makes_a_flavor_boot_that_had_no_valid_host(real_cloud, hv2):
    servers, cluster = real_cloud.servers, real_cloud.kubernetes
    refused = servers.boot(VGPU_FLAVOR, "small", hv2.name)
    assert "No valid host" in refused["fault"]["message"]
    servers.delete(refused)
    wishes = {"free": {"LAB-1Q": 1, "LAB-2Q": 1}, "rest": 0, "schedule": "0 0 29 2 *"}
    pod.install_chart(real_cloud, layout=LARGE, components=["nova"], reslice=wishes)
    in_namespace = ("-n", pod.NAMESPACE)
    cluster.kubectl(*in_namespace, "create", "job", "now", "--from=cronjob/node-agent-reslice")
    cluster.kubectl(*in_namespace, "wait", "job/now", "--for=condition=Complete", "--timeout=5m")
    sold = "CUSTOM_VGPU_LABGPU_1:1", "MEMORY_MB:1"
    hv2.wait(lambda: all(real_cloud.placement.candidates(hv2.name, each) for each in sold), 900)
    assert len(hv2.hostdevs(servers.boot(VGPU_FLAVOR, "small", hv2.name))[1]) == 1
    assert len(hv2.hostdevs(servers.named("large"))[1]) == 1
