"""Guests and node devices as libvirt's XML, for its test driver and for a real daemon."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from xml.sax.saxutils import escape

from node_agent.model.pci import PciAddress


def guest_id(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def hostdev(device: str) -> str:
    """For a PCI address or an mdev's UUID."""
    if ":" not in device:
        source = f"<source><address uuid='{device}'/></source>"
        return f"<hostdev mode='subsystem' type='mdev' model='vfio-pci'>{source}</hostdev>"
    at = PciAddress.parse(device)
    address = (
        f"domain='{at.domain:#x}' bus='{at.bus:#x}' slot='{at.slot:#x}' function='{at.function:#x}'"
    )
    source = f"<source><address {address}/></source>"
    return f"<hostdev mode='subsystem' type='pci' managed='yes'>{source}</hostdev>"


def domain(name: str, *devices: str, running: bool = True, kind: str = "test") -> str:
    """`running` counts only in the test driver's file."""
    shut_off = "" if running else "<test:runstate>5</test:runstate>"
    arch = " arch='x86_64'" if kind == "qemu" else ""
    return (
        f"<domain type='{kind}' xmlns:test='http://libvirt.org/schemas/domain/test/1.0'>"
        f"<name>{escape(name)}</name><uuid>{guest_id(name)}</uuid>{shut_off}"
        f"<memory unit='MiB'>64</memory><os><type{arch}>hvm</type></os>"
        f"<devices>{''.join(map(hostdev, devices))}</devices></domain>"
    )


def pci_node_device(address: str, ids: str, pci_class: str = "030200", extra: str = "") -> str:
    at, (vendor, product) = PciAddress.parse(address), ids.split(":")
    return (
        f"<device><name>{at.node_device}</name><capability type='pci'>"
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
