"""The real service against a real kube-apiserver and Placement, on a built or captured host."""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from lab import faults, guests, hosts, paths
from lab.agent import Agent
from lab.cloud import Cloud, plug_and_time, running_cloud
from lab.demo import drains, layouts, real_cloud, repairs
from lab.demo.show import NAME, heading, print_wrapped, show_cloud, show_log
from lab.sysfs import Sysfs
from lab.waiting import until
from node_agent.host.archive import load_archive
from node_agent.host.capture import capture
from node_agent.host.memory_tree import Folder, Link
from node_agent.host.scan import scan
from node_agent.host.sysroot import open_sysroot
from node_agent.model.errors import AgentError
from node_agent.policy.classify import GpuRules

GRACE, HOLD_DOWN = 1, 2


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="leave it all up until Ctrl-C")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--sysroot", metavar="CAPTURE", help="a capture or a folder to run on")
    where.add_argument("--cloud", action="store_true", help="run on a whole OpenStack cloud")
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        with tempfile.TemporaryDirectory(prefix="node-agent-demo-") as folder:
            if arguments.cloud:
                real_cloud.demonstrate(Path(folder), arguments.keep)
            else:
                _demonstrate(Path(folder), arguments.sysroot, arguments.keep)
    except AgentError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    heading("Stopped the agent and the servers")
    return 0


def _demonstrate(folder: Path, sysroot: str | None, keep: bool) -> None:
    host = _copy_of(sysroot, folder) if sysroot else hosts.mixed_server(folder / "host")
    heading("Starting etcd, kube-apiserver and Placement on loopback")
    with running_cloud(folder) as cloud:
        service = cloud.enrol(folder / "agent", NAME, host.root)
        service.configure(health={"grace": GRACE, "hold_down": HOLD_DOWN})
        if sysroot:
            gpus = scan(open_sysroot(str(host.root)), GpuRules()).gpus
            kinds = dict.fromkeys(kind.name for gpu in gpus for kind in gpu.mdev_types)
            service.configure(placement={"mdev_types": ",".join(kinds)})
        else:
            _add_guests(cloud, service, host)
        heading(f"Starting node-agent on {sysroot or 'a built host with an A2 and two A100s'}")
        with service.running():
            cloud.wait_until_synced(NAME)
            time.sleep(1.5)  # Until the check that follows the first pass is over.
            show_cloud(cloud)
            card = _plug_in(cloud, service, host)
            _break_and_mend(cloud, service, host, card)
            if not sysroot:
                repairs.demonstrate(cloud, folder)
                drains.demonstrate(cloud, folder, service)
                layouts.demonstrate(cloud, folder)
                drains.plan_rollout(service)
            if keep:
                _keep(cloud, service, host)


def _add_guests(cloud: Cloud, service: Agent, host: Sysfs) -> None:
    """As a scheduler would: an allocation each, which needs the providers to be there."""
    service.json("sync")
    vgpu, whole = "instance-00000001", "instance-00000002"
    cloud.placement.allocate(f"{NAME}_pci_0000_17_00_4", guests.guest_id(vgpu), VGPU=1)
    cloud.placement.allocate(f"{NAME}_0000:B1:00.0", guests.guest_id(whole), CUSTOM_PCI_10DE_20F1=1)
    domains = (guests.domain(vgpu, hosts.MDEV), guests.domain(whole, "0000:b1:00.0", running=False))
    parts = (*guests.node_devices(host), *domains)
    service.configure(libvirt={"uri": guests.driver_uri(host.root / "libvirt.xml", parts)})


def _copy_of(sysroot: str, folder: Path) -> Sysfs:
    """The demo plugs a card in, and must not do that to the original."""
    root = open_sysroot(os.path.join(os.environ.get("CALLER_DIR", ""), sysroot))
    capture(root, folder / "host.tar.gz", scan(root, GpuRules()).gpus)
    _write_out(load_archive(str(folder / "host.tar.gz")).top, folder / "host")
    return Sysfs(folder / "host")


def _write_out(folder: Folder, path: Path) -> None:
    path.mkdir()
    for name, node in folder.items():
        if isinstance(node, Link):
            (path / name).symlink_to(node.target)
        elif isinstance(node, bytes):
            (path / name).write_bytes(node)
        else:
            _write_out(node, path / name)


def _plug_in(cloud: Cloud, service: Agent, host: Sysfs) -> str:
    taken = os.listdir(host.devices)
    buses = (f"0000:{bus:02x}:" for bus in range(0xE3, 0, -1))
    address = next(bus for bus in buses if not any(n.startswith(bus) for n in taken)) + "00.0"
    card = host.add(address, "10de:2331", driver="vfio-pci", numa=1, plugged=False)
    heading(f"Plugging in an H100 at {address}")
    seen = len(service.log().splitlines())
    arrival = plug_and_time(cloud, service, host, card)
    until(
        lambda: "CUSTOM_GPU_10DE_2331" in cloud.kubernetes.hypervisor(NAME)["spec"]["customTraits"]
    )
    print(
        f"After the {arrival.event}, it was in the Hypervisor in "
        f"{arrival.hypervisor_seconds * 1000:.0f} ms, and in Placement too in "
        f"{arrival.both_seconds * 1000:.0f} ms. The agent's log:\n"
    )
    show_log(service, seen)
    return address


def _break_and_mend(cloud: Cloud, service: Agent, host: Sysfs, address: str) -> None:
    def show_candidates() -> None:
        found = cloud.placement.candidates(NAME, "CUSTOM_PCI_10DE_2331:1")
        print(f"\nPlacement's candidates for one H100: {', '.join(found) or 'none'}")

    heading(f"The H100 falls off the bus (grace {GRACE} s and hold-down {HOLD_DOWN} s here)")
    seen = len(service.log().splitlines())
    faults.fall_off_bus(host, address)
    service.announce_change()
    until(lambda: cloud.fences(NAME).get(address, {}).get("effective"))
    show_log(service, seen)
    show_candidates()
    heading("It answers again")
    seen = len(service.log().splitlines())
    faults.answer_again(host, address)
    service.announce_change()
    until(lambda: cloud.events(NAME)[-1]["reason"] == "GPUUnfenced")
    until(lambda: cloud.placement.candidates(NAME, "CUSTOM_PCI_10DE_2331:1"))
    show_log(service, seen)
    show_candidates()
    heading("The Events, read back from kube-apiserver")
    for event in cloud.events(NAME):
        print_wrapped(f"{event['type']} {event['reason']}: ", [event["message"]])


def _keep(cloud: Cloud, service: Agent, host: Sysfs) -> None:
    kubectl = paths.program(paths.KUBERNETES, "kubectl")
    headers = "-H 'X-Auth-Token: admin' -H 'OpenStack-API-Version: placement 1.39'"
    agent = shlex.join((str(paths.NODE_AGENT), "--config-file", str(service.config)))
    heading("It stays up until Ctrl-C. In another terminal:")
    for line in (
        shlex.join(
            (kubectl, f"--kubeconfig={cloud.kubernetes.admin_kubeconfig}", "get", "hv", "-oyaml")
        ),
        f"curl -s {headers} {cloud.placement.url}/resource_providers",
        f"{agent} discover",
        f"tail -f {service.log_path}",
        f"rm {host.devices}/ADDRESS && kill -HUP {service.pid}  # pull a GPU out",
    ):
        print(f"  {line}")
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()


sys.exit(main())
