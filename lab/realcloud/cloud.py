"""Puts the control plane and its compute hosts together. Every server listens on loopback."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lab import agent, paths
from lab.cloud import Cloud
from lab.inifile import Sections
from lab.realcloud import compute
from lab.realcloud.backends import MySql, RabbitMq
from lab.realcloud.compute import ComputeHost
from lab.realcloud.servers import Servers
from lab.realcloud.services import Glance, Neutron, NovaControllers
from lab.rig import install
from lab.rig.guest import SERVERS
from lab.servers.base import Server
from lab.servers.keystone import Keystone
from lab.servers.kubernetes import SERVICE_ADDRESS, Kubernetes
from lab.servers.placement import Placement

WHOLE_FLAVOR = "gpu.dedicated.device-1111-1111"
PAIR_FLAVOR = "gpu.multi.device-1111-1111"
VGPU_FLAVOR = "gpu.small.rage-128-pro-agp-4x-lab-1q"
LARGE_VGPU_FLAVOR = "gpu.small.rage-128-pro-agp-4x-lab-2q"
WHOLE_VGPU_CARD_FLAVOR = "gpu.dedicated.rage-128-pro-agp-4x-5046"
VF_FLAVOR = "gpu.small.82576-gigabit-network-connection-10ca-vf"

_SMALL = "--vcpus 1 --ram 64 --disk 1"
"""The size of a flavor that fits the emulated host."""
_EMULATED = {"timeout": 60, "start_spread": 0}
"""An emulated host is slow enough to take an idle Placement for a crowded one."""
_FOR_CONTROLLERS = re.compile(r"\[pci]|\[filter_scheduler]|alias |pci_in_placement ")


class RealCloud:
    """Keystone, Placement, Glance, Neutron, Nova and Kubernetes, with hosts that are still off."""

    def __init__(self, folder: Path, kubernetes: Kubernetes, hosts: Sequence[ComputeHost]) -> None:
        self.folder = folder
        self.kubernetes = kubernetes
        self.hosts = hosts
        self.keystone = keystone = Keystone(folder / "keystone", token_seconds=7 * 86400)
        self.placement = Placement(folder / "placement", keystone, token_cache_seconds=3600)
        self.glance = Glance(folder / "glance", keystone)
        self.neutron = Neutron(folder / "neutron", keystone)
        self.nova = NovaControllers(folder / "nova", keystone)
        self.database = MySql(folder / "mysql", keystone.password)
        self.bus = RabbitMq(folder / "rabbitmq", keystone.password)
        self.servers = Servers(self.nova)
        self.published = Cloud(kubernetes, self.placement)
        self.clouds_yaml = folder / "clouds.yaml"
        self._logins: dict[str, dict[str, object]] = {}
        self._connect_hosts()

    def start_control_plane(self) -> None:
        """Start all but Nova's controllers, which wait for the first host's aliases."""
        keystone = self.keystone
        keystone.start()
        self._logins["nova"] = keystone.add_user("nova", "admin", "service")
        self._logins["node-agent"] = keystone.add_user("node-agent", "service")
        catalog = {"placement": self.placement, "image": self.glance, "network": self.neutron}
        for kind, server in (catalog | {"compute": self.nova}).items():
            keystone.add_to_catalog(kind, public=server.url, internal=_from_guest(server.url))
        self.database.start()
        self.nova.install(self.database, self.bus, self._logins["nova"])
        for service in (*catalog.values(), self.bus):
            service.start()
        self.placement.http.headers["X-Auth-Token"] = keystone.token()
        login = {name: value for name, value in keystone.credentials.items() if name != "auth_type"}
        cloud = {"auth": login, "compute_api_version": "2.96"}
        self.clouds_yaml.write_text(json.dumps({"clouds": {"lab": cloud}}))

    def set_up(self, host: ComputeHost) -> None:
        """Install Nova and the agent on a host that has booted, and apply its layout."""
        self.kubernetes.create_hypervisor(host.name)
        self.label(host, "lab")
        host.install_nova(self._nova_settings(host))
        kubeconfig = install.kubeconfig_for_guest(self.kubernetes, self.kubernetes.kubeconfig)
        host.install_agent(self.agent_settings(), kubeconfig)
        host.apply_layout()

    def give_cards_to_nova(self, host: ComputeHost) -> None:
        """Generate the host's nova.conf. The controllers start with the first host's aliases."""
        lines = host.generate_nova_conf().splitlines()
        if not self.nova.aliases.read_text():
            self._set_aliases("\n".join(filter(_FOR_CONTROLLERS.match, lines)))

    def _set_aliases(self, aliases: str) -> None:
        if aliases != self.nova.aliases.read_text():
            self.nova.aliases.write_text(aliases)
            self.nova.stop()
            self.nova.start()

    def set_up_for_all_layouts(self) -> None:
        """Give the controllers the whole fleet's aliases and flavors, as from a desk."""
        desk = ("--kubeconfig", self.kubernetes.admin_kubeconfig)
        self._set_aliases(agent.output("generate", "aliases", *desk))
        self.shell(agent.output("generate", "flavors", "--all", *_SMALL.split(), *desk))

    def label(self, host: ComputeHost, layout: str) -> None:
        labels = {"node-agent.c5c3.io/layout": layout}
        self.kubernetes.merge(self.kubernetes.path(host.name), {"metadata": {"labels": labels}})

    def add_host(self, host: ComputeHost) -> None:
        """Boot another host, set it up like the first, and let the two copy disks to each other."""
        host.start()
        self.set_up(host)
        self.give_cards_to_nova(host)
        host.start_services()
        host.allow_ssh(self.hosts[0].allow_ssh())
        self.wait_until_schedulable(host)

    def wait_until_schedulable(self, host: ComputeHost) -> None:
        """Wait until Nova knows the host, and each of its cards is offered."""
        host.wait(lambda: self.placement.find(host.name), 600)
        self.nova.manage("cell_v2", "discover_hosts")
        host.wait(lambda: "CUSTOM_VGPU_CAPABLE" in self.placement.traits(host.name))
        host.wait(lambda: len(self.offered(host)) == 6, 600)

    def offered(self, host: ComputeHost) -> set[str]:
        """Return the cards on which Placement has room for a guest."""
        cards = set()
        for name, totals in self.placement.totals(host.name).items():
            for kind in totals:
                if f"{host.name}_{name}" in self.placement.candidates(host.name, f"{kind}:1"):
                    cards.add(re.sub(r"pci_(\w+)_(\w+)_(\w+)_(\w)", r"\1:\2:\3.\4", name).lower())
        return cards

    def shell(self, script: str) -> str:
        """Run a script in which `openstack` is the real client, logged in as the admin."""
        env = {
            "PATH": f"{paths.NOVA}/bin:{os.defpath}",
            "HOME": str(self.folder),
            **self.client_env,
        }
        done = subprocess.run(["sh", "-e"], input=script, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{script}` failed:\n{done.stderr}")
        return done.stdout

    @property
    def client_env(self) -> dict[str, str]:
        return {"OS_CLIENT_CONFIG_FILE": str(self.clouds_yaml), "OS_CLOUD": "lab"}

    def agent_settings(self) -> Sections:
        # The emulated host is some twenty times slower than a real one.
        return {
            "discovery": {"include": compute.GPU_IDS},
            "health": {"grace": 20, "hold_down": 5},
            "libvirt": {"timeout": 120},
            "kubernetes": {"kubeconfig": "/etc/node-agent/kubeconfig", "timeout": 60},
            "nova": {"version": "2026.2"},
            "layout": {"file": "/etc/node-agent/layout.yaml"},
            "cleaning": {"enabled": True},
            "api": {"metrics_listen": f"0.0.0.0:{compute.METRICS_PORT}"},
            "placement": self._login_from_guest("node-agent") | _EMULATED,
        }

    def stop(self) -> None:
        for server in (self.nova, self.bus, self.database, *self._reached_by_hosts()):
            server.stop()

    def _nova_settings(self, host: ComputeHost) -> Sections:
        login = self._login_from_guest("nova")
        return {
            "DEFAULT": {
                "transport_url": self.bus.transport_url(SERVERS),
                "my_ip": host.address,
                "compute_driver": "libvirt.LibvirtDriver",
                "state_path": "/var/lib/nova",
                "log_file": compute.NOVA_LOG,
                "allow_resize_to_same_host": True,
                "resume_guests_state_on_host_boot": True,
                "shutdown_timeout": 1,
                "rpc_response_timeout": 300,
                "report_interval": 60,
                "service_down_time": 600,
            },
            "oslo_messaging_rabbit": {"heartbeat_timeout_threshold": 0},
            "oslo_concurrency": {"lock_path": "/run/lock"},
            "libvirt": {"virt_type": "qemu", "cpu_mode": "none"},
            "vnc": {"enabled": False},
            "placement": login,
            "neutron": login,
            "service_user": login | {"send_service_user_token": True},
        }

    def _login_from_guest(self, user: str) -> dict[str, object]:
        address = {"auth_url": _from_guest(f"{self.keystone.url}/v3")}
        return self._logins[user] | address | {"valid_interfaces": "internal"}

    def _reached_by_hosts(self) -> tuple[Server, ...]:
        return self.keystone, self.placement, self.glance, self.neutron, self.bus

    def _connect_hosts(self) -> None:
        for host in self.hosts:
            for server in self._reached_by_hosts():
                host.reaches[SERVERS, server.port] = server.port
            host.reaches[SERVERS, install.KUBERNETES_PORT] = self.kubernetes.port
            host.reaches[SERVICE_ADDRESS, 443] = self.kubernetes.port
            for other in self.hosts:
                host.reaches[other.address, compute.SSH_PORT] = other.serves[compute.SSH_PORT]


@contextlib.contextmanager
def running_real_cloud(
    folder: Path,
    kubernetes: Kubernetes,
    hosts: Sequence[ComputeHost],
    announce: Callable[[str], None] = print,
) -> Iterator[RealCloud]:
    """Yield a cloud in which every generated flavor boots on the first host. The others are off."""
    first = hosts[0]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            stack.push(host)
        announce("Starting OpenStack's control plane, and booting the compute host")
        cloud = RealCloud(folder, kubernetes, hosts)
        stack.callback(cloud.stop)
        first.power_on()
        cloud.start_control_plane()
        first.wait_for_boot()
        announce("Installing nova-compute and the agent, and applying the layout")
        cloud.set_up(first)
        announce("Generating nova.conf and the flavors")
        cloud.give_cards_to_nova(first)
        # The agent's command is away for a moment while its unit merges the package again.
        flavors = first.output(f"node-agent generate flavors {_SMALL}")
        first.start_services()
        cloud.shell(flavors)
        announce("Waiting until each card has been cleaned, and is offered")
        cloud.wait_until_schedulable(first)
        yield cloud


def _from_guest(url: str) -> str:
    return url.replace("127.0.0.1", SERVERS)
