"""One more host, whose card logs an Xid under a tenant's guest: from `show` to the repair."""

from pathlib import Path

from lab import faults, guests, hosts, pci_bus
from lab.cloud import Cloud
from lab.demo.show import heading, run
from lab.resets import Resets

_NAME, _CARD, _GUEST = "hv-paged", "0000:84:00.0", "instance-00000007"


def demonstrate(cloud: Cloud, folder: Path) -> None:
    heading("On another host, a card logs Xid 119 under a guest. The kernel's reset is a stand-in")
    host = hosts.empty_server(folder / _NAME)
    faults.boot(host)
    hosts.add_t4(host, _CARD)
    faults.give_serial(host, _CARD, 0x48B02D5A3C7E1F04)
    uuid = "GPU-7d4e9b1a-52c0-8f36-a1d7-0b9e64c2f853"
    hosts.add_nameplate(host, _CARD, "570.133.10", "90.04.96.00.01", uuid, slot="4")
    host.write(_CARD, current_link_speed="8.0 GT/s PCIe")
    mdev = host.add_mdev(_CARD, "nvidia-232", hosts.MDEV)
    agent = cloud.enrol(folder / f"{_NAME}-agent", _NAME, host.root)
    agent.configure(placement={"mdev_types": "nvidia-232"})
    metadata = guests.nova_metadata("render-7", "gpu.small.t4-4q", "studio")

    def set_guests(*domains: str) -> None:
        parts = (*guests.node_devices(host), *domains)
        agent.configure(libvirt={"uri": guests.driver_uri(host.root / "libvirt.xml", parts)})

    with Resets(host) as resets, pci_bus.running(host):
        resets.equip(_CARD)
        set_guests(guests.domain(_GUEST, mdev, metadata=metadata))
        agent.json("sync")
        faults.log_xid(host, _CARD, 119, "Timeout waiting for RPC from GSP")
        agent.json("sync")
        run(agent, "show", _GUEST)
        heading("The guest is moved away")
        host.remove_mdev(mdev)
        set_guests()
        run(agent, "reset", _CARD)
        run(agent, "history", _CARD)
