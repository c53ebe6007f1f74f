"""deploy/ on a real API server of its own, with tokens such as a pod gets."""

import json

import pytest
import requests
import yaml

from lab import agent as node_agent
from lab import faults, guests, paths
from lab.agent import Agent
from lab.cloud import Cloud
from lab.servers.kubernetes import Kubernetes
from lab.waiting import until
from node_agent.conf.loader import Configuration, Origin
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.koordinator.settings import KoordinatorOptions
from node_agent.features.kubelet.settings import KubeletOptions
from node_agent.service import FEATURES

DEPLOY = paths.PROJECT / "deploy"
ONE = "0000:b1:00.0"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
STATUS = {"status": {"conditions": []}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("cluster")) as server:
        server.install(node_agent.output("generate", "crd"))
        server.kubectl("apply", "--validate=strict", "-k", str(DEPLOY / "base"))
        server.kubectl("apply", "-f", str(DEPLOY / "components/kubelet/admission.yaml"))
        for name in ("mine", "theirs"):
            server.create_hypervisor(name)
            server.evict(name, name)
        yield server


@pytest.fixture(scope="module")
def pods_token(cluster):
    spec = cluster.get("/apis/apps/v1/namespaces/node-agent/daemonsets/node-agent")["spec"]
    cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": "mine"}})
    pod = {"metadata": {"name": "pod"}, "spec": spec["template"]["spec"] | {"nodeName": "mine"}}
    cluster.call("POST", "/api/v1/namespaces/node-agent/pods", pod)
    bound = ("--bound-object-kind=Pod", "--bound-object-name=pod")
    token = cluster.kubectl("-n", "node-agent", "create", "token", "node-agent", *bound).strip()
    who = {"Authorization": f"Bearer {token}"}
    # A new policy takes a moment to reach the server's admission.
    until(lambda: not may(cluster, who, "PATCH", cluster.path("theirs") + "/status", STATUS))
    return token


def may(cluster, who, method, path, body):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    try:
        cluster.call(
            method, path, body, headers=who | {"Content-Type": kind}, params={"dryRun": "All"}
        )
    except requests.HTTPError as error:
        if error.response.status_code != 403:
            raise
        return False
    return True


def test_the_whole_agent_works_with_a_pods_rights(
    cluster, pods_token, placement, mixed, name, tmp_path
):
    cloud = Cloud(cluster, placement)
    agent = Agent(tmp_path / "agent", "mine", mixed.root, cluster, placement)
    agent.configure(
        kubernetes={"kubeconfig": cluster.write_kubeconfig("pod", pods_token)},
        placement={"owner": "agent", "root_provider": name},
        health={"grace": 0},
    )
    agent.set_guests(guests.domain("g"))
    faults.fall_off_bus(mixed, ONE)
    eviction = f"/apis/{cluster.group}/v1/evictions/mine"
    with agent.running():
        until(lambda: cloud.events("mine"))
        until(lambda: cluster.get(eviction).get("status"))
        until(lambda: cluster.hypervisor("mine")["spec"].get("customTraits"))
        until(lambda: cluster.answers(f"{LEASES}/mine"))
        assert agent.api.call("POST", "/v1/onboard").status == 200
    assert "forbidden" not in agent.log().lower()
    agent.json("withdraw")
    assert cluster.hypervisor("mine")["spec"]["customTraits"] == []
    assert not cluster.answers(f"{LEASES}/mine")


@pytest.mark.parametrize("identity", ["pod", "systemd"])
def test_a_node_writes_only_what_is_its_own(cluster, pods_token, identity):
    who = {"Authorization": f"Bearer {pods_token}"}
    if identity == "systemd":
        who = {"Impersonate-User": "node-agent:mine", "Impersonate-Group": "node-agents"}

    def writes(host):
        about = {"kind": "Hypervisor", "name": host}
        event = {"metadata": {"name": "e"}, "involvedObject": about}
        return [
            may(cluster, who, "PATCH", cluster.path(host) + "/status", STATUS),
            may(
                cluster, who, "PATCH", cluster.path(host), {"spec": {"customTraits": ["CUSTOM_X"]}}
            ),
            may(cluster, who, "PATCH", f"/apis/{cluster.group}/v1/evictions/{host}/status", STATUS),
            may(cluster, who, "POST", "/api/v1/namespaces/default/events", event),
            may(cluster, who, "POST", LEASES, {"metadata": {"name": host, "namespace": "default"}}),
            may(cluster, who, "POST", LEASES, place(host)),
        ]

    def place(holder):
        metadata = {"name": "node-agent.nova-restart.0", "namespace": "default"}
        return {"metadata": metadata, "spec": {"holderIdentity": holder}}

    assert (writes("mine"), writes("theirs")) == ([True] * 6, [False] * 6)
    for holder in ("mine", "theirs"):
        cluster.call("POST", LEASES, place(holder))
        path = f"{LEASES}/node-agent.nova-restart.0"
        assert may(cluster, who, "DELETE", path, None) == (holder == "mine")
        cluster.call("DELETE", path)
    for change in ({"spec": {"maintenance": "auto"}}, {"metadata": {"labels": {"a": "b"}}}):
        assert not may(cluster, who, "PATCH", cluster.path("mine"), change)
    assert not may(cluster, who, "DELETE", cluster.path("mine"), None)


def test_a_node_makes_only_its_own_koordinator_device(shared, cluster, pods_token):
    cluster.install(next(shared.glob("schemas/*_devices.yaml")).read_text())
    cluster.kubectl("apply", "-f", str(DEPLOY / "components/koordinator/rights.yaml"))
    who, version = {"Authorization": f"Bearer {pods_token}"}, "scheduling.koordinator.sh/v1alpha1"

    def may_create(name):
        body = {"apiVersion": version, "kind": "Device", "metadata": {"name": name}}
        return may(cluster, who, "POST", f"/apis/{version}/devices", body)

    until(lambda: may_create("mine"))
    assert not may_create("theirs")


def test_a_node_annotates_only_itself_and_its_pods(cluster, pods_token):
    who, pods = {"Authorization": f"Bearer {pods_token}"}, "/api/v1/namespaces/node-agent/pods"
    spec = cluster.get(f"{pods}/pod")["spec"] | {"nodeName": "theirs"}
    cluster.call("POST", pods, {"metadata": {"name": "far"}, "spec": spec})
    cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": "theirs"}})
    own = {"metadata": {"annotations": {"nvidia.com/gpu-topo": "x"}}}
    paths = ("/api/v1/nodes/mine", f"{pods}/pod", "/api/v1/nodes/theirs", f"{pods}/far")
    assert [may(cluster, who, "PATCH", path, own) for path in paths] == [True, True, False, False]
    for path, change in (
        (paths[0], {"metadata": {"annotations": {"other": "x"}}}),
        (paths[0], {"metadata": {"labels": {"a": "b"}}}),
        (paths[0], {"spec": {"unschedulable": True}}),
        (paths[1], {"spec": {"activeDeadlineSeconds": 1}}),
    ):
        assert not may(cluster, who, "PATCH", path, change)


def test_a_token_that_is_bound_to_no_pod_writes_nothing(cluster, pods_token):
    token = cluster.kubectl("-n", "node-agent", "create", "token", "node-agent").strip()
    who = {"Authorization": f"Bearer {token}"}
    assert not may(cluster, who, "PATCH", cluster.path("mine") + "/status", STATUS)


def test_every_component_is_accepted_and_configures_the_agent(cluster, tmp_path, monkeypatch):
    (tmp_path / "deploy").symlink_to(DEPLOY)
    overlay = {
        "resources": ["deploy/base", "deploy/extender"],
        "components": [
            f"deploy/components/{each.name}"
            for each in (DEPLOY / "components").iterdir()
            if each.name != "monitoring"
        ],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    stream = cluster.kubectl("kustomize", str(tmp_path))
    cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=stream)
    daemonset, _ = (each for each in yaml.safe_load_all(stream) if each["kind"] == "DaemonSet")
    pod = daemonset["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from-the-node"))
    groups = [group for feature in FEATURES for group in feature.options]
    conf = Configuration(Origin(folders=[str(DEPLOY / "base")], groups=groups)).settings
    assert (conf.host, conf.health.kernel_log) == ("from-the-node", True)
    assert "SYSLOG" in container["securityContext"]["capabilities"]["add"]
    assert (conf.of(KoordinatorOptions).enabled, conf.of(FabricOptions).enabled) == (True, True)
    assert conf.of(KubeletOptions).plugins == ("vfio", "topology")
    assert conf.api.metrics_listen.endswith(f":{container['ports'][0]['containerPort']}")
