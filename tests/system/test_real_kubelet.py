"""The plugins and the extender, with two real kubelets, containerd and kube-scheduler."""

import contextlib
import json
import os
from types import SimpleNamespace

import pytest

from lab import faults, hosts, paths
from lab.agent import Agent
from lab.fabric.boards import Hgx
from lab.node.kubelet import Kubelet
from lab.node.scheduling import Extender, Pods, Scheduler
from lab.waiting import until

pytestmark = pytest.mark.xdist_group("kubelet")

TOPOLOGY, A100, MDEVS = "nvidia.com/gpu-topo", "gpu.c5c3.io/10de_20f1", "gpu.c5c3.io/nvidia-746"
ONE, OTHER, A2 = "0000:b1:00.0", "0000:e3:00.0", "0000:3b:00.0"
PAIR = ["0000:13:00.0", "0000:14:00.0"]
NODES = ["/dev/iommu", "/dev/vfio/devices/vfio0", *(f"/dev/vfio/{n}" for n in ("vfio", *range(99)))]


def group(host, device):
    folder = host.path(device) if ":" in device else host.root / "sys/bus/mdev/devices" / device
    return f"/dev/vfio/{(folder / 'iommu_group').resolve().name}"


def extenders_kubeconfig(cluster):
    cluster.kubectl("apply", "-k", str(paths.PROJECT / "deploy/extender"))
    token = cluster.kubectl("-n", "node-agent", "create", "token", "node-agent-extender")
    return cluster.write_kubeconfig("extender", token.strip())


@pytest.fixture(scope="module")
def lab(cloud, tmp_path_factory):
    """The node `near` has a pair of GPUs on one switch. `far` has a pair apart, and a board."""
    folder, cluster = tmp_path_factory.mktemp("nodes"), cloud.kubernetes
    near = hosts.add_switched_cards(hosts.empty_server(folder / "near"), "nvidia")
    hosts.add_a100(near, ONE)
    near.write(near.path(ONE) / "vfio-dev/vfio0")
    near.write(near.root / "dev/vfio/devices", vfio0="")
    near.add_mdev(hosts.add_a2(near, A2, vfs=2)[0], "nvidia-746", hosts.MDEV)
    far = hosts.empty_server(folder / "far")
    for numa, address in enumerate(PAIR):
        far.add(address, "10de:20f1", driver="nvidia", numa=numa)
    board = Hgx(far, folder / "board")
    faults.boot(far)
    with contextlib.ExitStack() as stack:
        made = SimpleNamespace(board=board, pods=Pods(cluster))
        for name, host, plugins in (
            ("near", near, "vfio,topology"),
            ("far", far, "fabric,topology"),
        ):
            kubelet = stack.enter_context(Kubelet(name, cluster, NODES))
            agent = Agent(folder / f"agent-{name}", name, host.root, cluster, None)
            agent.configure(
                kubelet=kubelet.settings | {"plugins": plugins, "annotate": True, "interval": 0.5},
                kubernetes={"enabled": False},
                libvirt={"enabled": False},
                health={"grace": 0, "hold_down": 0},
                fabric=board.settings if "fabric" in plugins else {},
            )
            service = stack.enter_context(contextlib.ExitStack())
            service.enter_context(agent.running())
            setattr(
                made,
                name,
                SimpleNamespace(host=host, kubelet=kubelet, agent=agent, service=service),
            )
        extender = stack.enter_context(Extender(folder / "extender", extenders_kubeconfig(cluster)))
        stack.enter_context(Scheduler(folder / "scheduler", cluster, extender))
        for node, gpus in ((made.near, 6), (made.far, 2)):
            node.kubelet.wait_until_ready()
            until(
                lambda node=node, gpus=gpus: (
                    node.kubelet.allocatable(TOPOLOGY) == gpus == len(free(node))
                )
            )
        yield made
        assert "Traceback" not in made.near.agent.log() + made.far.agent.log()


def free(node):
    return json.loads(node.kubelet.node()["metadata"]["annotations"].get(TOPOLOGY, "{}")).get(
        "free", ()
    )


def run(lab, node, name, resource, count=1):
    lab.pods.create(name, resource, count)
    pod = lab.pods.settled(name)
    assert (pod["status"]["phase"], pod["spec"]["nodeName"]) == ("Running", node.kubelet.name), pod
    return node.kubelet.seen_by(pod)


def test_vfio_pods_see_their_groups_and_health_and_new_cards_reach_the_node(lab):
    near = lab.near
    environment, nodes = run(lab, near, "card", A100)
    assert environment["PCI_RESOURCE_GPU_C5C3_IO_10DE_20F1"] == ONE
    assert nodes == {
        "/dev/vfio/vfio",
        group(near.host, ONE),
        "/dev/iommu",
        "/dev/vfio/devices/vfio0",
    }
    environment, nodes = run(lab, near, "vgpu", MDEVS)
    assert environment["MDEV_PCI_RESOURCE_GPU_C5C3_IO_NVIDIA-746"] == hosts.MDEV
    assert nodes == {"/dev/vfio/vfio", group(near.host, hosts.MDEV)}

    for change, allocatable in (
        (hosts.add_a100, 2),
        (faults.fall_off_bus, 1),
        (faults.answer_again, 2),
    ):
        change(near.host, OTHER)
        near.agent.announce_change()
        until(lambda allocatable=allocatable: near.kubelet.allocatable(A100) == allocatable)
    lab.pods.delete("card", "vgpu")


def test_the_extender_sends_a_pod_to_the_better_node(lab):
    near, far = lab.near, lab.far
    # The scheduler alone would spread these, and so send the second to the far node.
    environment, _ = run(lab, near, "pair", TOPOLOGY, 2)
    assert environment["NVIDIA_VISIBLE_DEVICES"] in (
        ",".join(f"0000{each}" for each in order) for order in (PAIR, PAIR[::-1])
    )
    until(lambda: lab.pods.get("pair")["metadata"].get("annotations") == {TOPOLOGY: ",".join(PAIR)})
    until(lambda: len(free(near)) == 4)
    run(lab, near, "next", TOPOLOGY, 2)
    lab.pods.delete("pair", "next")
    until(lambda: len(free(near)) == 6)
    # The far node's GPUs have only each other, across the sockets.
    run(lab, far, "single", TOPOLOGY)
    lab.pods.delete("single")


def test_a_gpu_that_only_an_init_container_has_is_held_until_its_pod_ends(lab):
    near = lab.near
    lab.pods.create_with_init_container("early", TOPOLOGY, "near")
    until(lambda: len(free(near)) == 5)
    uid = lab.pods.get("early")["metadata"]["uid"]
    assert f"is held by the pod {uid}" in near.agent.command("decommission", "--dry-run").stderr
    lab.pods.delete("early")
    until(lambda: len(free(near)) == 6)


def test_pods_that_race_for_overlapping_partitions_never_both_get_them(lab):
    far, board = lab.far, lab.board
    for _ in range(2):
        until(lambda: far.kubelet.allocatable("nvidia.com/gpu-h200-8x") == 1)
        until(lambda: far.kubelet.allocatable("nvidia.com/gpu-h200-4x") == 2)
        for size in (8, 4):
            lab.pods.create(f"racer-{size}", f"nvidia.com/gpu-h200-{size}x", node="far")
        pods = [lab.pods.settled(f"racer-{size}") for size in (8, 4)]
        assert sorted(each["status"]["phase"] for each in pods) == ["Failed", "Running"]
        (winner,) = (each for each in pods if each["status"]["phase"] == "Running")
        (partition,) = board.active
        groups = {group(far.host, gpu) for gpu in board.gpus(partition)}
        assert far.kubelet.seen_by(winner)[1] == groups | {"/dev/vfio/vfio"}
        lab.pods.delete("racer-8", "racer-4")
        until(lambda: not board.active)


def test_a_pod_keeps_its_partition_through_every_restart(lab):
    far, board, halves = lab.far, lab.board, "nvidia.com/gpu-h200-4x"
    until(lambda: far.kubelet.allocatable(halves) == 2)
    environment, _ = run(lab, far, "keeper", halves)
    assert environment["PCI_RESOURCE_NVIDIA_COM_GPU-H200-4X"] == ",".join(board.gpus(1))
    until(lambda: far.kubelet.allocatable("nvidia.com/gpu-h200-8x") == 0)
    started, changes = lab.pods.get("keeper")["status"]["containerStatuses"], len(board.changes)

    far.service.close()
    until(lambda: far.kubelet.allocatable(halves) == 0)
    board.restart()
    far.service.enter_context(far.agent.running())
    until(lambda: far.kubelet.allocatable(halves) == 2)
    far.kubelet.restart()
    until(lambda: far.agent.log().count(f"registered {halves}") == 2)
    until(lambda: far.kubelet.allocatable(halves) == 2)

    run(lab, far, "second", halves)
    assert board.changes[changes:] == ["--set-activated-list 1", "-a 2"]
    (now,) = lab.pods.get("keeper")["status"]["containerStatuses"]
    assert (now["containerID"], now["state"]) == (started[0]["containerID"], started[0]["state"])
    lab.pods.delete("keeper", "second")
    until(lambda: not board.active)


def after_a_reboot(lab, name):
    """Wait until the kubelet has started the pod again or rejected it, and return its status."""

    def settled():
        status = lab.pods.get(name)["status"]
        restarted = any(
            each["restartCount"] and "running" in each["state"]
            for each in status.get("containerStatuses", ())
        )
        return (restarted or status["phase"] == "Failed") and status

    return until(settled, 90, pause=0.2)


def test_pods_survive_a_reboot_if_the_kubelet_starts_once_the_agent_is_ready(lab):
    far, board = lab.far, lab.board
    wanted = {"linked": "nvidia.com/gpu-h200-4x", "plain": TOPOLOGY}
    for name, resource in wanted.items():
        until(lambda resource=resource: far.kubelet.allocatable(resource) == 2)
        lab.pods.create(name, resource, node="far", restartPolicy="Always")
        assert lab.pods.settled(name)["status"]["phase"] == "Running"
    active = board.active
    with far.kubelet.rebooting():
        far.service.close()
        faults.boot(far.host)
        board.restart(waits=False)
        far.service.enter_context(far.agent.running())
        # Other tests keep the cores busy. This does what the drop-in's CPUWeight does.
        for thread in os.listdir(f"/proc/{far.agent.pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, int(thread), -20)
    for name in wanted:
        status = after_a_reboot(lab, name)
        assert status["phase"] == "Running", status
    assert board.active == active
    # A pod that this run of the kubelet was never seen to list leaves its partition idle.
    far.agent.json("sync")
    lab.pods.delete(*wanted)
    until(lambda: not board.active)


def test_the_kubelet_rejects_a_pod_for_good_if_it_starts_before_the_agent(lab):
    far = lab.far
    until(lambda: far.kubelet.allocatable(TOPOLOGY) == 2)
    lab.pods.create("late", TOPOLOGY, node="far", restartPolicy="Always")
    assert lab.pods.settled("late")["status"]["phase"] == "Running"
    with far.kubelet.rebooting():
        far.service.close()
    status = after_a_reboot(lab, "late")
    far.service.enter_context(far.agent.running())
    assert (status["phase"], status["reason"]) == ("Failed", "UnexpectedAdmissionError")
    lab.pods.delete("late")


def test_in_gpu_mode_a_pod_gets_the_gpus_of_one_partition(lab):
    far, board, resource = lab.far, lab.board, "nvidia.com/gpu-h200"
    far.service.close()
    far.agent.configure(kubelet={"fabric_mode": "gpu"})
    far.service.enter_context(far.agent.running())
    until(lambda: far.kubelet.allocatable(resource) == 8)
    environment, _ = run(lab, far, "vm", resource, 2)
    (partition,) = board.active
    assert sorted(environment["PCI_RESOURCE_NVIDIA_COM_GPU-H200"].split(",")) == board.gpus(
        partition
    )
    lab.pods.delete("vm")
