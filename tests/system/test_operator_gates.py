"""The chart on a cluster with the deployed CRDs. The tests replay the operator's writes."""

import os
import subprocess

import pytest
import requests
import yaml

from lab import faults, fleets, guests, hosts, mdev_driver, paths
from lab.agent import Agent, command, output
from lab.servers.kubernetes import Kubernetes
from lab.waiting import until
from node_agent.model.hypervisor import DEPLOYED_GROUP

pytestmark = pytest.mark.xdist_group("chart")

NAMESPACE, ONE, TWO = "gpu-system", "0000:b1:00.0", "0000:ca:00.0"
GATED = {"node-agent.c5c3.io/gated": "true"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not paths.SHARED.is_dir():
        pytest.skip(f"{paths.SHARED} is absent, and with it the deployed CRDs")
    with Kubernetes(tmp_path_factory.mktemp("cluster"), with_rights=False) as server:
        server.group = DEPLOYED_GROUP
        for each in paths.SHARED.glob(f"schemas/{DEPLOYED_GROUP}_*.yaml"):
            server.install(each.read_text())
        server.start_controllers()

        def helm(*arguments):
            where = (f"--kubeconfig={server.admin_kubeconfig}", "-n", NAMESPACE)
            return subprocess.check_output(
                [paths.program(paths.HELM, "helm"), *arguments, *where], text=True
            )

        # No kubelet is here to run the hook's Job, so its command runs with the Job's rights.
        helm("install", "node-agent", paths.PROJECT / "deploy", "--create-namespace", "--no-hooks")
        server.kubectl(
            "apply", "--validate=strict", "-f", "-", stdin=helm("get", "hooks", "node-agent")
        )
        token = server.kubectl("-n", NAMESPACE, "create", "token", "node-agent-patch-crd").strip()
        conf = server.folder / "job.conf"
        conf.write_text(f"[kubernetes]\nkubeconfig = {server.write_kubeconfig('job', token)}\n")
        assert "add the GPU fields" in output("--config-file", conf, "patch-crd")
        assert "Nothing to change" in output("--config-file", conf, "patch-crd")
        helm("upgrade", "node-agent", paths.PROJECT / "deploy", "--no-hooks")
        probe = Operator(server, "probe", GATED)
        path = server.evict("probe", "probe")
        until(lambda: probe.refusal("PreflightChecksSucceeded", path=path, dry_run=True), 60)
        yield server


class Operator:
    def __init__(self, cluster, name, labels):
        self.cluster, self.path = cluster, cluster.path(name)
        cluster.create_hypervisor(name)
        cluster.merge(self.path, {"metadata": {"labels": labels}})

    def condition(self, kind, path=None):
        found = self.cluster.get(path or self.path).get("status", {}).get("conditions", ())
        return next((each for each in found if each["type"] == kind), {})

    def refusal(self, kind, status="True", reason="Succeeded", path=None, dry_run=False):
        """Set a condition by a merge patch of the whole list, under the object's version."""
        path = path or self.path
        current = self.cluster.get(path)
        new = {"type": kind, "status": status, "reason": reason, "message": ""}
        new["lastTransitionTime"] = "2026-12-25T08:00:00Z"
        others = [
            each for each in current.get("status", {}).get("conditions", ()) if each["type"] != kind
        ]
        version = {"resourceVersion": current["metadata"]["resourceVersion"]}
        body = {"metadata": version, "status": {"conditions": [*others, new]}}
        try:
            self.cluster.merge(f"{path}/status" + "?dryRun=All" * dry_run, body)
        except requests.HTTPError as error:
            if error.response.status_code == 409:
                return self.refusal(kind, status, reason, path, dry_run)
            if error.response.status_code != 403:
                raise
            return error.response.json()["message"]
        return None

    def fences(self):
        found = self.cluster.get(self.path).get("status", {}).get("gpu", {}).get("fences", ())
        return {each["pciAddress"]: each["sources"] for each in found}


def agent_of(cluster, placement, name, host, folder):
    """Return an agent that has a kubeconfig of its own, made as the manual says."""
    env = {
        "PATH": f"{paths.KUBERNETES}/bin:{os.defpath}",
        "KUBECONFIG": cluster.admin_kubeconfig,
        "HOME": folder,
    }
    script = [paths.PROJECT / "deploy/host-kubeconfig", name]
    (folder / f"{name}.kubeconfig").write_bytes(subprocess.check_output(script, env=env))
    agent = Agent(folder / name, name, host.root, cluster, placement)
    agent.configure(
        kubernetes={"kubeconfig": folder / f"{name}.kubeconfig"},
        placement={"owner": "agent"},
        discovery={"interval": 1},
        health={"grace": 0, "hold_down": 0},
    )
    agent.set_guests()
    return agent


def test_each_gate_holds_and_then_opens(cluster, placement, mixed, name, tmp_path):
    operator, agent = (
        Operator(cluster, name, GATED),
        agent_of(cluster, placement, name, mixed, tmp_path),
    )
    assert operator.refusal("Onboarding", reason="Testing") is None
    assert operator.refusal("Onboarding", reason="Handover") is None
    said = operator.refusal("TraitsUpdated")
    assert (
        "waits for GPUOnboarded=True. The node agent has not set it. See `kubectl describe" in said
    )
    faults.fall_off_bus(mixed, ONE)
    with mdev_driver.running(mixed), agent.running():
        until(lambda: operator.condition("GPUOnboarded").get("reason") == "ChecksFailed")
        assert f"health of {ONE}" in operator.refusal("Onboarding", "False")
        assert operator.refusal("TraitsUpdated", "False", "Failed") is None
        until(lambda: operator.fences() == {ONE: ["onboarding", "fault"]})
        faults.answer_again(mixed, ONE)
        until(lambda: operator.refusal("TraitsUpdated") is None)
        assert (operator.refusal("Onboarding", "False"), operator.fences()) == (None, {})

    # The operator does not copy the label to the Eviction.
    agent.set_guests(guests.domain("whole", TWO))
    eviction = cluster.evict(name, name)
    assert "has not set it" in operator.refusal("PreflightChecksSucceeded", path=eviction)
    with agent.running():
        until(lambda: operator.condition("GPUEvictable", eviction))
        assert "NoDestination" in operator.refusal("PreflightChecksSucceeded", path=eviction)
    Operator(cluster, f"{name}-b", {})
    agent_of(cluster, placement, f"{name}-b", hosts.mixed_server(tmp_path / "b"), tmp_path).json(
        "sync"
    )
    with agent.running():
        until(lambda: operator.refusal("PreflightChecksSucceeded", path=eviction) is None)
        message = operator.condition("GPUEvictable", eviction)["message"]
        assert f"Only a cold migration can move {guests.guest_id('whole')}" in message
        cluster.merge(operator.path, {"spec": {"maintenance": "termination"}})
        until(lambda: "GuestsHoldGpus" in operator.refusal("AgentPodsEvicted"))
    agent.set_guests()
    with mdev_driver.running(mixed), agent.running():
        until(lambda: operator.refusal("AgentPodsEvicted") is None)
    assert "forbidden" not in agent.log().lower()


def test_a_host_without_the_label_or_past_a_gate_is_never_held_and_any_can_be_let_through(
    cluster, name
):
    steps = [
        ("Onboarding", "True"),
        ("TraitsUpdated", "True"),
        ("Onboarding", "False"),
        ("AgentPodsEvicted", "True"),
    ]
    plain, dead = Operator(cluster, name, {}), Operator(cluster, f"{name}-dead", GATED)
    assert [plain.refusal(*step) for step in steps] == [None] * 4
    assert plain.refusal("PreflightChecksSucceeded", path=cluster.evict(name, name)) is None
    cluster.merge(plain.path, {"metadata": {"labels": GATED}})
    assert plain.refusal("Ready") is None

    eviction = cluster.evict(f"{name}-dead", f"{name}-dead")
    assert [bool(dead.refusal(*step)) for step in steps] == [False, True, True, True]
    cluster.kubectl("annotate", "hypervisor", f"{name}-dead", "node-agent.c5c3.io/let-through=dead")
    assert [dead.refusal(*step) for step in steps] == [None] * 4
    until(lambda: dead.refusal("PreflightChecksSucceeded", path=eviction) is None)


def test_a_selector_picks_the_hosts(cluster, name):
    selector = "worker.gardener.cloud/pool in (gpu, big),!spare,rack!=7"
    stream = output("generate", "gates", "--selector", selector)
    cluster.kubectl("apply", "-f", "-", stdin=stream.replace("node-agent-gate-", "pool-"))
    labels = {"worker.gardener.cloud/pool": "gpu"}
    held, spare = (
        Operator(cluster, name, labels),
        Operator(cluster, f"{name}-b", labels | {"spare": ""}),
    )
    until(lambda: held.refusal("AgentPodsEvicted", dry_run=True))
    assert spare.refusal("AgentPodsEvicted") is None
    eviction = cluster.evict(name, "unknown")
    cluster.merge(eviction, {"metadata": {"labels": labels}})
    assert held.refusal("PreflightChecksSucceeded", path=eviction)
    assert len(list(yaml.safe_load_all(stream))) == 10
    for wrong in ("", "a=b,", "a in ()", "a=b c", "a='x'"):
        assert command("generate", "gates", "--selector", wrong).returncode == 2


def test_a_node_that_is_onboarding_gets_its_pod(cluster):
    keys = ("node.gardener.cloud/critical-components-not-ready", "nvidia.com/gpu")
    for node, taints in (("new", keys), ("other", ("something-else",))):
        metadata = {"name": node, "labels": {"nova.openstack.cloud.sap/virt-driver": "kvm"}}
        cluster.call("POST", "/api/v1/nodes", {"metadata": metadata})
        spec = {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]}
        cluster.merge(f"/api/v1/nodes/{node}", {"spec": spec})
    (pod,) = until(lambda: cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"])
    terms = pod["spec"]["affinity"]["nodeAffinity"][
        "requiredDuringSchedulingIgnoredDuringExecution"
    ]
    assert terms["nodeSelectorTerms"][0]["matchFields"][0]["values"] == ["new"]


def test_the_cron_job_orders_a_card_and_can_change_nothing_else(cluster, tmp_path):
    free = ("--set-json", 'reslice.free={"L40S-12Q": 4, "L40S-24Q": 0}')
    helm = (
        paths.program(paths.HELM, "helm"),
        "template",
        paths.PROJECT / "deploy",
        "-n",
        NAMESPACE,
    )
    only = ("--kube-version=1.34.0", "-s", "templates/reslice.yaml")
    objects = subprocess.check_output((*helm, *free, *only), text=True)
    cluster.kubectl("apply", "--validate=strict", "-f", "-", stdin=objects)
    cron_job = next(each for each in yaml.safe_load_all(objects) if each["kind"] == "CronJob")
    job = cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    token = cluster.kubectl("-n", NAMESPACE, "create", "token", job["serviceAccountName"]).strip()
    cluster.create_hypervisor("sliced")
    status = fleets.sliced_host("sliced", [("L40S-24Q", 0)])["status"]
    cluster.merge(cluster.path("sliced") + "/status", {"status": status})

    def answer(method, path, body):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
        address = f"{cluster.url}{path}?dryRun=All"
        trust = str(cluster.certificate)
        return requests.request(
            method, address, json=body, headers=headers, verify=trust
        ).status_code

    def is_refused(patch):
        return answer("PATCH", cluster.path("sliced"), patch) == 403

    until(lambda: is_refused({"metadata": {"annotations": {"node-agent.c5c3.io/fence": "{}"}}}))
    assert is_refused({"metadata": {"labels": {"node-agent.c5c3.io/layout": "other"}}})
    assert is_refused({"spec": {"customTraits": ["CUSTOM_X"]}})
    leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
    assert answer("POST", leases, {"metadata": {"name": "sliced"}}) == 403
    kubeconfig = cluster.write_kubeconfig("reslice", token)
    output("--config-file", "/dev/null", *job["containers"][0]["args"], "--kubeconfig", kubeconfig)
    orders = cluster.hypervisor("sliced")["metadata"]["annotations"]["node-agent.c5c3.io/shapes"]
    assert ("L40S-12Q" in orders, "node-agent-reslice" in orders) == (True, True)
