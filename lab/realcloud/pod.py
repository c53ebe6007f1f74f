"""Makes a compute host a Kubernetes node, and runs the agent there from the Helm chart."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from lab import paths
from lab.inifile import as_ini
from lab.node import image
from lab.realcloud.cloud import RealCloud
from lab.realcloud.compute import ComputeHost
from lab.rig import install

NAMESPACE = "node-agent"

_CONTROLLERS = "daemonset,job,serviceaccount,root-ca-cert-publisher,garbagecollector"
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "lab",
    "type": "ptp",
    "ipam": {"type": "host-local", "subnet": "10.0.2.128/25", "routes": [{"dst": "0.0.0.0/0"}]},
}
_CONTAINERD = f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image.NAME}"
disable_apparmor = true
cni.bin_dir = "/usr/lib/cni"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "resolvConf": "",
    "makeIPTablesUtilChains": False,
    "enableServer": False,
    "registerWithTaints": [],
}
# The pods' addresses lie in the guest's own network, so it answers for them.
_STEPS = """
mount -o ro,X-mount.mkdir /dev/vdd /opt/node
sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.proxy_arp=1
systemctl start containerd
for archive in /opt/node/*.tar; do ctr -n k8s.io images import "$archive"; done
systemd-run --unit kubelet /opt/node/kubelet --config /etc/kubelet.json \
  --kubeconfig /etc/kubeconfig --node-ip 10.0.2.15 \
  --node-labels nova.openstack.cloud.sap/virt-driver=kvm
"""


def build_disk(target: Path) -> None:
    """Build a host's third disk, with the kubelet and the image that the Containerfile gives."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        script = paths.PROJECT / "lab/image.sh"
        subprocess.run((script, f"{folder}/agent.tar"), check=True, stdout=subprocess.DEVNULL)
        image.write(Path(folder, "sandbox.tar"))
        shutil.copy(paths.program(paths.KUBERNETES, "kubelet"), folder)
        subprocess.run(("mkfs.erofs", "--quiet", "-x-1", target, folder), check=True)


def join_cluster(cloud: RealCloud, host: ComputeHost) -> None:
    cluster = cloud.kubernetes
    cluster.start_controllers(_CONTROLLERS)
    cluster.start_scheduler()
    host.write("/etc/kubeconfig", install.kubeconfig_for_guest(cluster, cluster.admin_kubeconfig))
    host.write("/etc/cni/net.d/lab.conf", json.dumps(_NETWORK))
    host.write("/etc/containerd/config.toml", _CONTAINERD)
    host.write("/etc/kubelet.json", json.dumps(_KUBELET))
    host.run(_STEPS, timeout=1800)  # The emulated host unpacks the image for ten minutes or more.
    node = f"/api/v1/nodes/{host.name}"
    host.wait(lambda: cluster.answers(node))
    cluster.kubectl("wait", f"node/{host.name}", "--for=condition=Ready", "--timeout=5m")
    # The controller that would take its taint away also evicts the pods of a node that is slow.
    cluster.merge(node, {"spec": {"taints": None}})


def install_chart(cloud: RealCloud, **values: Any) -> None:
    """Install or upgrade the chart, with the options that the hosts' own services have."""
    cluster = cloud.kubernetes
    config = cloud.agent_settings()
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "node-agent", "namespace": NAMESPACE},
        "stringData": {"placement.conf": as_ini({"placement": config.pop("placement")})},
    }
    cluster.kubectl("apply", "-f", "-", stdin=json.dumps(secret))
    del config["layout"], config["api"], config["kubernetes"]["kubeconfig"]
    values |= {"image": {"repository": "localhost/node-agent", "tag": "lab"}, "config": config}
    command = (
        *(paths.program(paths.HELM, "helm"), f"--kubeconfig={cluster.admin_kubeconfig}"),
        *("upgrade", "--install", "-n", NAMESPACE, "node-agent", str(paths.PROJECT / "deploy")),
        # The lab has granted the chart's rights already, for the agents under systemd.
        *("--take-ownership", "--force-conflicts", "--timeout=10m", "--values=-"),
    )
    env = {"HOME": str(cloud.folder)}
    subprocess.run(command, input=json.dumps(values), text=True, env=env, check=True)
    cluster.kubectl("-n", NAMESPACE, "rollout", "status", "daemonset/node-agent", "--timeout=10m")


def log(host: ComputeHost) -> str:
    """Return what the agent's present pod has logged."""
    return host.output("cat /var/log/pods/node-agent_node-agent-?????_*/node-agent/*.log")
