"""Guests and node devices as libvirt's XML, for its test driver and for a real daemon."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from uuid import NAMESPACE_OID, uuid5
from xml.sax.saxutils import escape

from lab.sysfs import Sysfs
from node_agent.model.pci import PciAddress


def guest_id(name: str) -> str:
    return str(uuid5(NAMESPACE_OID, name))


def hostdev(device: str) -> str:
    """For a PCI address or an mdev's UUID."""
    if ":" not in device:
        source = f"<source><address uuid='{device}'/></source>"
        return f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'>{source}</hostdev>"
    source = f"<source>{_address(device)}</source>"
    return f"<hostdev mode='subsystem' type='pci' managed='yes'>{source}</hostdev>"


def nova_metadata(server: str, flavor: str, project: str) -> str:
    return (
        "<metadata><nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'>"
        f"<nova:name>{escape(server)}</nova:name><nova:flavor name='{escape(flavor)}'/><nova:owner>"
        f"<nova:project uuid='{guest_id(project).replace('-', '')}'>{escape(project)}"
        "</nova:project></nova:owner></nova:instance></metadata>"
    )


def domain(
    name: str,
    *devices: str,
    running: bool = True,
    kind: str = "test",
    uuid: str | None = None,
    metadata: str = "",
) -> str:
    """`running` counts only in the test driver's file."""
    shut_off = "" if running else "<test:runstate>5</test:runstate>"
    arch = " arch='x86_64'" if kind == "qemu" else ""
    return (
        f"<domain type='{kind}' xmlns:test='http://libvirt.org/schemas/domain/test/1.0'>"
        f"<name>{escape(name)}</name><uuid>{uuid or guest_id(name)}</uuid>{shut_off}{metadata}"
        f"<memory unit='MiB'>64</memory><os><type{arch}>hvm</type></os>"
        f"<devices>{''.join(map(hostdev, devices))}</devices></domain>"
    )


def pci_node_device(address: str, ids: str, pci_class: str = "030200", extra: str = "") -> str:
    at, (vendor, product) = PciAddress.parse(address), ids.split(":")
    return (
        f"<device><name>{at.node_device}</name><parent>computer</parent><capability type='pci'>"
        f"<class>0x{pci_class}</class><domain>{at.domain}</domain><bus>{at.bus}</bus>"
        f"<slot>{at.slot}</slot><function>{at.function}</function>"
        f"<product id='0x{product}'/><vendor id='0x{vendor}'/>{extra}</capability></device>"
    )


def mdev_node_device(mdev: str, kind: str, parent: str) -> str:
    return (
        f"<device><name>mdev_{mdev.replace('-', '_')}</name>"
        f"<parent>{PciAddress.parse(parent).node_device}</parent><capability type='mdev'>"
        f"<type id='{kind}'/><uuid>{mdev}</uuid><iommuGroup number='900'/></capability></device>"
    )


def driver_uri(path: Path, parts: Iterable[str]) -> str:
    """Write a file for libvirt's test driver."""
    path.write_text(f"<node>{''.join(parts)}</node>")
    return f"test://{path}"


def node_devices(host: Sysfs) -> list[str]:
    """What libvirt lists for a built host."""
    documents = []
    for address in sorted(os.listdir(host.devices)):
        folder = host.path(address)
        vendor, product, pci_class = (_read(folder / n)[2:] for n in ("vendor", "device", "class"))
        extra = "".join(_capabilities(folder))
        documents.append(pci_node_device(address, f"{vendor}:{product}", pci_class, extra))
        for link in folder.glob("*/mdev_type"):
            documents.append(mdev_node_device(link.parent.name, link.resolve().name, address))
    return documents


def _capabilities(folder: Path) -> Iterator[str]:
    def address_of(link: Path) -> str:
        return _address(link.resolve().name)

    if (folder / "physfn").exists():
        yield f"<capability type='phys_function'>{address_of(folder / 'physfn')}</capability>"
    if (folder / "sriov_totalvfs").exists():
        vfs = "".join(map(address_of, folder.glob("virtfn*")))
        count = _read(folder / "sriov_totalvfs")
        yield f"<capability type='virt_functions' maxCount='{count}'>{vfs}</capability>"
    if kinds := sorted(folder.glob("mdev_supported_types/*")):
        types = (
            f"<type id='{kind.name}'><deviceAPI>vfio-pci</deviceAPI><availableInstances>"
            f"{_read(kind / 'available_instances')}</availableInstances></type>"
            for kind in kinds
        )
        yield f"<capability type='mdev_types'>{''.join(types)}</capability>"
    if (folder / "iommu_group").exists():
        yield f"<iommuGroup number='{(folder / 'iommu_group').resolve().name}'/>"
    if (node := _read(folder / "numa_node")) != "-1":
        yield f"<numa node='{node}'/>"


def _address(text: str) -> str:
    at = PciAddress.parse(text)
    return (
        f"<address domain='{at.domain:#x}' bus='{at.bus:#x}' slot='{at.slot:#x}' "
        f"function='{at.function:#x}'/>"
    )


def _read(path: Path) -> str:
    return path.read_text().strip()
