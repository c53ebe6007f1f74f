"""The demo on a whole cloud: a server boots with a card, which is cleaned when it has gone."""

import contextlib
import re
import shlex
import signal
from pathlib import Path

from lab import agent, paths
from lab.demo.show import heading
from lab.realcloud.cloud import (
    LARGE_VGPU_FLAVOR,
    VGPU_FLAVOR,
    WHOLE_FLAVOR,
    RealCloud,
    running_real_cloud,
)
from lab.realcloud.compute import OTHER_VGPU_CARD, SSH_PORT, ComputeHost
from lab.rig import install
from lab.servers.kubernetes import Kubernetes

_CREATE = "openstack server create --wait --nic none --image blank --flavor"


def demonstrate(folder: Path, keep: bool) -> None:
    heading("Building the agent's package. The whole demo takes about a quarter of an hour")
    host = ComputeHost(1, install.build_package(folder))
    with Kubernetes(folder / "kubernetes") as kubernetes:
        kubernetes.install(agent.output("generate", "crd"))
        with running_real_cloud(folder, kubernetes, [host], heading) as cloud:
            _on_host(host, "node-agent layout show")
            _as_admin(cloud, "openstack flavor list -c Name")
            _as_admin(cloud, f"{_CREATE} {WHOLE_FLAVOR} -c status tenant")
            (card,), _ = host.hostdevs(cloud.servers.named("tenant"))
            _on_host(host, f"node-agent show {card}")
            _as_admin(cloud, "openstack server delete --wait tenant")
            host.wait(lambda: card in cloud.offered(host))
            _on_host(host, f"node-agent history {card}")
            _change_layout(cloud, host)
            if keep:
                _keep(cloud, host)


def _change_layout(cloud: RealCloud, host: ComputeHost) -> None:
    heading("Letting the agent restart Nova, and creating the flavors of all layouts")
    host.let_agent_restart_nova()
    cloud.set_up_for_all_layouts()
    logged = len(host.agent_log())
    heading(f"kubectl label hypervisor {host.name} node-agent.c5c3.io/layout=large --overwrite")
    cloud.label(host, "large")
    host.wait(lambda: "open the host" in host.agent_log()[logged:], 900)
    print(*re.findall(r"\] ((?:host|nova): .*)", host.agent_log()[logged:]), sep="\n")
    host.wait(lambda: OTHER_VGPU_CARD in cloud.offered(host))
    _as_admin(cloud, f"{_CREATE} {LARGE_VGPU_FLAVOR} -c status large")


def _on_host(host: ComputeHost, command: str) -> None:
    heading(f"On {host.name}: {command}")
    print(host.output(command))


def _as_admin(cloud: RealCloud, command: str) -> None:
    heading(command)
    print(cloud.shell(command).strip())


def _keep(cloud: RealCloud, host: ComputeHost) -> None:
    key = cloud.folder / "ssh-key"
    key.touch(0o600)
    key.write_text(host.allow_ssh())
    variables = cloud.client_env | {"KUBECONFIG": str(cloud.kubernetes.admin_kubeconfig)}
    ssh = f"ssh -i {key} -p {host.serves[SSH_PORT]} -o UserKnownHostsFile={cloud.folder}/hosts"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += (
        f'openstack() {{ {shlex.quote(paths.program(paths.NOVA, "openstack"))} "$@"; }}',
        f'kubectl() {{ {shlex.quote(paths.program(paths.KUBERNETES, "kubectl"))} "$@"; }}',
        f'{host.name}() {{ {ssh} -o StrictHostKeyChecking=accept-new root@127.0.0.1 "$@"; }}',
    )
    (cloud.folder / "openrc").write_text("\n".join(lines) + "\n")
    heading("It stays up until Ctrl-C. In another terminal:")
    for line in (
        f". {cloud.folder}/openrc",
        f"{_CREATE} {VGPU_FLAVOR} mine",
        f"{host.name} node-agent discover",
        "kubectl get hypervisors",
    ):
        print(f"  {line}")
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()
