"""A compute host: the lab's guest with nova-compute, and the agent set up as the manual says."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab import paths
from lab.inifile import Sections, as_ini
from lab.rig import install
from lab.rig.guest import Guest, Hardware
from lab.servers.base import unused_port
from node_agent.host.libvirt import documents

WITH_AUDIO, WHOLE, REMOVABLE = "0000:21:00.0", "0000:22:00.0", "0000:81:00.0"
VGPU_CARD, OTHER_VGPU_CARD, WITH_VFS = "0000:82:00.0", "0000:83:00.0", "0000:84:00.0"
GPU_IDS = "1234:1111,1002:5046,8086:10c9"
"""Two kinds of display, and a network card that stands in for an Intel GPU with VFs."""

LAYOUT = """\
version: 1
layouts:
  lab:
    - &displays {id: "1234:1111", passthrough: true}
    - &small {id: "1002:5046", vgpu: LAB-1Q}
    - &vfs {id: "8086:10c9", vfs: 2}
  large: [*displays, *small, *vfs, {address: "0000:83:00.0", vgpu: LAB-2Q}]
  whole: [*displays, *small, *vfs, {address: "0000:83:00.0", passthrough: true}]
"""
GPU_CONF = "/etc/nova/nova.conf.d/gpu.conf"
NOVA_LOG = "/var/log/nova-compute.log"
METRICS_PORT, SSH_PORT = 9415, 22

_STARTS_A_RECORD = re.compile(r" (ERROR|CRITICAL) \S+ \[((None )?req-|-\])")
_CARDS = (
    "bochs-display,bus=port0,addr=0.0,multifunction=on,romfile=",
    "ich9-intel-hda,bus=port0,addr=0.1",
    "bochs-display,bus=port1,romfile=",
    "bochs-display,id=removable,bus=port2,romfile=",
    *("ati-vga,bus=port3,romfile=", "ati-vga,bus=port4,romfile="),
    "igb,bus=port5,romfile=",
)
_NOVA_UNIT = f"""\
[Unit]
After=libvirtd.service network.target
RequiresMountsFor={paths.NOVA}
[Service]
Type=notify
NotifyAccess=all
ExecStart={paths.NOVA}/bin/nova-compute \
  --config-file /etc/nova/nova.conf --config-dir /etc/nova/nova.conf.d
TimeoutStartSec=600
# It takes minutes to stop by itself, and logs errors on the way.
KillSignal=SIGKILL
SuccessExitStatus=SIGKILL
[Install]
WantedBy=multi-user.target
"""
# Nova's files must be where they are on this machine, since its scripts name their Python.
_NOVA_STEPS = f"""
echo '/dev/vdc {paths.NOVA} erofs ro,X-mount.mkdir' >>/etc/fstab
mount {paths.NOVA}
ln -s {paths.NOVA}/bin/{{privsep-helper,nova-rootwrap}} /usr/local/bin/
mkdir -p /etc/nova/nova.conf.d /var/lib/nova/instances
cp -r {paths.NOVA}/etc/nova/rootwrap* /etc/nova/
echo "127.0.0.1 localhost $HOSTNAME" >/etc/hosts
hostname >/etc/hostname
: >/etc/resolv.conf
"""
_LAYOUT_STEPS = """
node-agent layout apply
cp /usr/share/hypervisor-node-agent/node-agent-layout.service /etc/systemd/system/
systemctl enable node-agent-layout
"""
_REMOVAL_STEPS = f"""
systemctl disable --now node-agent-sysext node-agent-layout
systemctl stop node-agent
node-agent withdraw --force
cd /etc/systemd/system
rm node-agent-*.service node-agent.service.d/{{lifecycle,cleaning,layout,nova}}.conf
rm -r /etc/node-agent /var/lib/node-agent /var/lib/extensions/node-agent.raw
systemd-sysext refresh
systemctl daemon-reload
printf '[pci]\\nreport_in_placement = true\\n' >{GPU_CONF}
systemctl restart --no-block nova-compute
"""
_KILLER = """
pattern='"stage": ?"(queued|closing|restarting|reporting)"'
# It waits by a read, since starting `sleep` that often would take half of an emulated processor.
exec 3<> <(:)
until read -rt 0.2 -u 3; do
  [[ $(</var/lib/node-agent/restart.json) =~ $pattern ]] || continue
  [[ $seen != *${BASH_REMATCH[1]}* ]] || continue
  seen+=" ${BASH_REMATCH[1]}"
  systemctl kill --signal=KILL node-agent && echo "$seen" >/root/killed
done
"""


class ComputeHost(Guest):
    def __init__(self, number: int, package: Path, more_disks: Sequence[Path] = ()) -> None:
        self.name = f"hv{number}"
        self.address = f"10.0.2.{100 + number}"
        """Where the other hosts reach its ssh."""
        disks = (package, paths.NOVA_IMAGE, *more_disks)
        super().__init__(Hardware(self.name, _CARDS, disks, memory_gib=4, has_two_threads=True))
        self.serves = {METRICS_PORT: unused_port(), SSH_PORT: unused_port()}

    def install_nova(self, settings: Sections) -> None:
        self.run(_NOVA_STEPS)
        self.write("/etc/nova/nova.conf", as_ini(settings))
        self.run("cat >/etc/systemd/system/nova-compute.service", _NOVA_UNIT)

    def install_agent(self, settings: Sections, kubeconfig: str) -> None:
        self.write("/etc/node-agent/kubeconfig", kubeconfig)
        self.write("/etc/node-agent/node-agent.conf", as_ini(settings))
        self.write("/etc/node-agent/layout.yaml", LAYOUT)
        install.install_package(self, ["lifecycle", "cleaning", "layout", "nova"])

    def remove_agent(self) -> None:
        """Leave a host with a running nova-compute that offers no GPU."""
        self.run(_REMOVAL_STEPS)

    def apply_layout(self) -> str:
        return self.output(_LAYOUT_STEPS)

    def generate_nova_conf(self) -> str:
        command = f"node-agent generate nova-conf --one-time-use --output {GPU_CONF}"
        return self.output(f"{command} >/dev/null; cat {GPU_CONF}")

    def start_services(self) -> None:
        """Start nova-compute and the agent together, as a boot does."""
        self.run("systemctl enable --now --no-block nova-compute node-agent-sysext")

    def let_agent_restart_nova(self) -> None:
        options = {
            "managed_file": GPU_CONF,
            "restart_command": "systemctl restart nova-compute",
            "restart_timeout": 600,
        }
        self.run("cat >>/etc/node-agent/node-agent.conf", as_ini({"nova": options}))
        self.run("systemctl restart node-agent")

    def kill_agent_at_each_stage(self) -> None:
        """Have the service killed once in each stage of its next restart of Nova."""
        self.write("/root/killer", _KILLER)
        self.run("systemd-run --unit killer bash /root/killer")

    def stages_of_kills(self) -> list[str]:
        return self.output("systemctl stop killer; cat /root/killed").split()

    def allow_ssh(self, key: str | None = None) -> str:
        """Let root log in, from here and to here, with this private key or a new one. Return it."""
        key = key or self.run("ssh-keygen -qt ed25519 -N '' -f /tmp/key; cat /tmp/key")[1]
        self.write("/root/.ssh/id_ed25519", key)
        self.write("/root/.ssh/config", "StrictHostKeyChecking accept-new\n")
        self.run("ssh-keygen -yf ~root/.ssh/id_ed25519 >~root/.ssh/authorized_keys")
        self.run("systemctl enable --now ssh")
        return key

    def wait_for_nova(self) -> None:
        self.wait(lambda: self.run("systemctl is-active nova-compute", check=False)[0] == 0, 600)

    def hostdevs(self, server: Any) -> tuple[list[str], list[str]]:
        """Return the PCI functions and the mdevs of a server that runs here."""
        if self.output(f"virsh domstate {server['id']}") != "running":
            raise RuntimeError(f"The server {server['id']} does not run on {self.name}.")
        guest = documents.parse_guest([self.output(f"virsh dumpxml {server['id']}")], running=True)
        return sorted(map(str, guest.pci_devices)), sorted(guest.mdevs)

    def agent(self, arguments: str) -> Any:
        """Run a command that must succeed, and return its JSON."""
        return json.loads(self.output(f"node-agent {arguments} --format json"))

    def api(self, method: str, path: str, body: object = None) -> Any:
        """Call the service. That takes a hundredth of the time of a command."""
        call = f"curl -sS --unix-socket /var/lib/node-agent/api.sock -X {method}"
        if body is not None:
            call += " --json @-"
        return json.loads(self.output(f"{call} 'http://agent/v1/{path}'", json.dumps(body)))

    def history(self, address: str, kind: str) -> list[Any]:
        events = self.api("GET", f"history?address={address}")["events"]
        return [event for event in events if event["kind"] == kind]

    def agent_log(self) -> str:
        return self.output("journalctl -u node-agent -o cat")

    def nova_errors(self) -> list[str]:
        """Return the first line of each error that nova-compute has logged."""
        lines = self.output(f"grep -E ' (ERROR|CRITICAL) ' {NOVA_LOG} || true").splitlines()
        return [line for line in lines if _STARTS_A_RECORD.search(line)]
