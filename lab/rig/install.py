"""Installs the packaged agent in the guest, as the manual says to."""

import base64
import json

import yaml

from lab.cloud import Cloud
from lab.rig.guest import GPU_IDS, SERVERS, Guest

NAME = "rig"
KUBERNETES_PORT, PLACEMENT_PORT = 6443, 8778

_CONFIGURATION = f"""\
[DEFAULT]
host = {NAME}
[discovery]
include = {",".join(GPU_IDS)}
interval = 36000
[health]
interval = 36000
grace = 2
hold_down = 5
[libvirt]
timeout = 120
[kubernetes]
kubeconfig = /etc/node-agent/kubeconfig
timeout = 30
[placement]
owner = agent
mdev_types = labgpu-1
auth_type = admin_token
token = admin
endpoint = http://{SERVERS}:{PLACEMENT_PORT}
timeout = 30
"""
_STEPS = """
mkdir -p /var/lib/extensions /etc/systemd/system/node-agent.service.d
cp /dev/vdb /var/lib/extensions/node-agent.raw
systemd-sysext refresh
cd /usr/share/hypervisor-node-agent
cp node-agent-sysext.service /etc/systemd/system/
ln -s "$PWD"/drop-ins/lifecycle.conf /etc/systemd/system/node-agent.service.d/
printf '[Service]\\nTimeoutStartSec=300\\n' >/etc/systemd/system/node-agent.service.d/emulated.conf
systemctl enable --now node-agent-sysext
"""


def ports(cloud: Cloud) -> dict[int, int]:
    return {KUBERNETES_PORT: cloud.kubernetes.port, PLACEMENT_PORT: cloud.placement.port}


def install(guest: Guest, cloud: Cloud) -> None:
    """No resync or health check comes for ten hours, so only events can wake the agent."""
    cloud.kubernetes.create_hypervisor(NAME)
    kubeconfig = yaml.safe_load(cloud.kubernetes.kubeconfig.read_text())
    kubeconfig["clusters"][0]["cluster"] = {
        "server": f"https://{SERVERS}:{KUBERNETES_PORT}",
        "tls-server-name": "127.0.0.1",
        "certificate-authority-data": base64.b64encode(
            cloud.kubernetes.certificate.read_bytes()
        ).decode(),
    }
    for name, text in (("kubeconfig", json.dumps(kubeconfig)), ("node-agent.conf", _CONFIGURATION)):
        guest.run(f"mkdir -p /etc/node-agent && (umask 077; cat >/etc/node-agent/{name})", text)
    guest.run(_STEPS)
