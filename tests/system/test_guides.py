"""The guides' commands, as they are written. Those for Ansible run in tests/system/cloud."""

import json

import yaml

from lab import faults, guests, hosts, manual, mdev_driver
from lab.agent import Agent
from lab.nvidia.driver import Driver
from lab.servers.kubernetes import Kubernetes
from lab.waiting import until

CARD, INSTANCE = "0000:17:00.0", "9e10f529-cec0-535a-8952-c699f8da84b0"
TO_T4 = {"L40S-12Q": "T4-1Q", "L40S-24Q": "T4-4Q", "L40S": "T4"}
"""Without Nova, only a card with mdevs is offered as vGPUs."""


def desk_at(kubernetes, folder, names=None):
    return manual.Desk(folder / "desk", {"KUBECONFIG": kubernetes.admin_kubeconfig}, names or {})


def test_a_host_is_upgraded_loses_a_card_and_leaves(own_cloud, tmp_path):
    agents, machines = {}, {}
    for name in ("hv1", "hv2"):
        host = machines[name] = hosts.mixed_server(tmp_path / name)
        faults.boot(host)
        hosts.add_nameplate(
            host, CARD, "550.54.16", "94.07.5B.00.55", f"GPU-{guests.guest_id(name)}", slot="7"
        )
        agent = agents[name] = own_cloud.enrol(tmp_path / f"{name}-agent", name, host.root)
        agent.configure(health={"grace": 0})
        agent.set_guests(*[guests.domain("tenant", hosts.MDEV, uuid=INSTANCE)] * (name == "hv1"))
        agent.json("sync")
    desk, agent = desk_at(own_cloud.kubernetes, tmp_path), agents["hv1"]

    def saved(name):
        return (desk.folder / name).read_text()

    planning, scripting, checking = manual.blocks("driver-upgrade")
    assert "2 hosts in 2 waves" in desk.run(planning)
    desk.run(scripting + "sh -n rollout.sh")
    assert INSTANCE in saved("rollout.sh")
    for name, host in machines.items():
        hosts.add_nameplate(
            host, CARD, "570.133.10", "94.07.5B.00.55", f"GPU-{guests.guest_id(name)}", slot="7"
        )
        agents[name].json("sync")
    assert "0 hosts in 0 waves" in desk.attempt(checking).stdout

    finding, draining, reporting, clearing = manual.blocks("failed-card")
    faults.log_xid(machines["hv1"], CARD, 64)
    agent.json("sync")
    shown = desk.run(finding)
    assert (f"{CARD} on hv1" in shown, "Next step:  return" in shown) == (True, True)
    desk.run(draining)
    assert f"--host=hv2 --wait -- {INSTANCE}" in saved("drain.sh")
    agent.set_guests()
    desk.use_configuration(agent.config)
    desk.run(reporting)
    assert "Xid" in saved("return.txt")
    agent.configure(
        libvirt={
            "uri": guests.driver_uri(tmp_path / "node.xml", guests.node_devices(machines["hv1"]))
        }
    )
    desk.run(clearing)
    assert own_cloud.fences("hv1") == {}

    draining, decommissioning, withdrawing = manual.blocks("leaving")
    with mdev_driver.running(machines["hv1"]):
        desk.run(draining + decommissioning + withdrawing)
    assert own_cloud.placement.names("hv1") == []
    assert "gpu" not in own_cloud.kubernetes.hypervisor("hv1").get("status", {})


def test_a_host_is_installed_on_kubernetes_and_resliced(placement, host, name, tmp_path):
    with (
        Kubernetes(tmp_path / "cluster", with_rights=False) as cluster,
        Driver(host, None) as driver,
    ):
        desk = desk_at(cluster, tmp_path, {"hv1": name, **TO_T4})
        (values,) = manual.blocks("first-host-kubernetes", "yaml")
        (desk.folder / "gpus.yaml").write_text(desk.adapted(values))
        (desk.folder / "placement.conf").write_text("[placement]\n")
        installing, creating, generating = manual.blocks("first-host-kubernetes")
        desk.run(installing)
        until(lambda: cluster.answers(cluster.path()))
        desk.run(creating)

        # No kubelet is here, so the pod's layout goes to a service of the test's.
        stored = desk.run("kubectl -n node-agent get configmap node-agent-layout -o json")
        layouts = yaml.safe_load(json.loads(stored)["data"]["layout.yaml"])
        layouts["layouts"]["vdi"] = [{"vgpu": "T4-4Q"}]
        file = tmp_path / "layout.yaml"
        file.write_text(json.loads(stored)["data"]["layout.yaml"])
        driver.add(CARD, "T4")
        agent = Agent(tmp_path / "agent", name, host.root, cluster, placement)
        agent.configure(
            kubernetes={"kubeconfig": cluster.admin_kubeconfig},
            placement={"owner": "agent"},
            layout={"file": file, **driver.options},
        )
        agent.set_guests()
        with agent.running():
            desk.run(generating.replace("15m", "90s"))
            assert "gpu.small.t4-1q" in (desk.folder / "flavors.sh").read_text()
            assert "alias" in (desk.folder / "gpu-aliases.conf").read_text()

            _, labelling, reslicing, _ = manual.blocks("reslicing")
            file.write_text(json.dumps(layouts))
            desk.run(labelling)
            until(lambda: driver.vgpus(CARD) == {"T4-4Q": 4})
            reslicing = reslicing.replace("reslice ", "reslice --rest 0 ")
            until(lambda: "Ordered: 1 card" in desk.attempt(reslicing).stdout, pause=1)
            until(lambda: driver.vgpus(CARD) == {"T4-1Q": 16})
