"""The guest of the kernel's tests, with the packaged agent as the manual says to install it."""

import base64
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import yaml

from lab import paths
from lab.cloud import Cloud
from lab.rig.guest import SERVERS, Guest, Hardware
from lab.servers.kubernetes import Kubernetes

NAME = "rig"
KUBERNETES_PORT, PLACEMENT_PORT = 6443, 8778

WITH_AUDIO, WITH_VFS = "0000:21:00.0", "0000:22:00.0"
SWITCHED, MDEV_PARENT, WITH_AER, HOT_PLUGGED = (f"0000:{bus}:00.0" for bus in (83, 84, 85, 86))
GPU_IDS = ("1234:1111", "1002:5046", "1af4:1050", "1b36:0010")
"""Three kinds of display, and an NVMe controller for its VFs."""

_CARDS = (
    "bochs-display,bus=port0,addr=0.0,multifunction=on,romfile=",
    "ich9-intel-hda,bus=port0,addr=0.1",
    "nvme-subsys,id=subsystem",
    "nvme,bus=port1,serial=1,subsys=subsystem,sriov_max_vfs=2,sriov_vq_flexible=4,sriov_vi_flexible=2",
    "x3130-upstream,id=switch,bus=port2",
    *(f"xio3130-downstream,id=down{n},bus=switch,chassis={n + 7}" for n in range(2)),
    *("secondary-vga,bus=down0", "ati-vga,bus=down1,romfile="),
    "virtio-gpu-pci,id=aer,bus=port3,aer=on",
)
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
# An emulated host is slow enough to take an idle Placement for a crowded one.
start_spread = 0
"""
_STEPS = """
mkdir -p /var/lib/extensions /etc/systemd/system/node-agent.service.d
cp /dev/vdb /var/lib/extensions/node-agent.raw
systemd-sysext refresh
cd /usr/share/hypervisor-node-agent
cp node-agent-sysext.service /etc/systemd/system/
for name in {drop_ins}; do
  ln -s "$PWD/drop-ins/$name.conf" /etc/systemd/system/node-agent.service.d/
done
printf '[Service]\\nTimeoutStartSec=300\\n' >/etc/systemd/system/node-agent.service.d/emulated.conf
"""


def build_package(folder: Path) -> Path:
    command = (paths.LAB / "venv/bin/python", "-m", "lab.package", "--output", folder)
    subprocess.run(command, cwd=paths.PROJECT, check=True, stdout=subprocess.DEVNULL)
    return folder / "node-agent.raw"


def install_package(guest: Guest, drop_ins: Sequence[str]) -> None:
    """Install the package, which must be the guest's first disk. The agent is not started."""
    guest.run(_STEPS.format(drop_ins=" ".join(drop_ins)))


def new_guest(package: Path, cloud: Cloud) -> Guest:
    guest = Guest(Hardware(NAME, _CARDS, [package]))
    guest.reaches[SERVERS, KUBERNETES_PORT] = cloud.kubernetes.port
    guest.reaches[SERVERS, PLACEMENT_PORT] = cloud.placement.port
    return guest


def kubeconfig_for_guest(server: Kubernetes, kubeconfig: Path) -> str:
    document = yaml.safe_load(kubeconfig.read_text())
    document["clusters"][0]["cluster"] = {
        "server": f"https://{SERVERS}:{KUBERNETES_PORT}",
        "tls-server-name": "127.0.0.1",
        "certificate-authority-data": base64.b64encode(server.certificate.read_bytes()).decode(),
    }
    return json.dumps(document)


def install(guest: Guest, cloud: Cloud) -> None:
    """No resync or health check comes for ten hours, so only events can wake the agent."""
    cloud.kubernetes.create_hypervisor(NAME)
    kubeconfig = kubeconfig_for_guest(cloud.kubernetes, cloud.kubernetes.kubeconfig)
    guest.write("/etc/node-agent/kubeconfig", kubeconfig)
    guest.write("/etc/node-agent/node-agent.conf", _CONFIGURATION)
    install_package(guest, ["lifecycle"])
    guest.run("systemctl enable --now node-agent-sysext")
