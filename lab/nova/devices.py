"""Gives Nova's fake libvirt the node devices of a built host. Runs in Nova's environment."""

import re
from typing import Any
from xml.etree import ElementTree


class Device:
    def __init__(self, xml: str) -> None:
        self.pci_device = xml

    def XMLDesc(self, flags: int = 0) -> str:  # noqa: N802
        return self.pci_device

    def name(self) -> str:
        return ElementTree.fromstring(self.pci_device).findtext("name", "")

    def setAutostart(self, on: int) -> None:  # noqa: N802
        """There is no next boot."""


class Devices:
    def __init__(self, documents: list[str], prefix: str) -> None:
        every = {device.name(): device for device in map(Device, documents)}
        self.devices = {name: each for name, each in every.items() if name.startswith(prefix)}

    def get_all_devices(self) -> list[str]:
        return list(self.devices)

    def get_device_by_name(self, name: str) -> Device | None:
        return self.devices.get(name)

    def get_all_mdev_capable_devices(self) -> list[str]:
        return [name for name, each in self.devices.items() if "mdev_types" in each.pci_device]


def install(connection: Any, documents: list[str]) -> None:
    connection.pci_info, connection.mdev_info = (
        Devices(documents, "pci_"),
        Devices(documents, "mdev_"),
    )

    def create_mdev(xml: str, flags: int) -> Device:
        request = ElementTree.fromstring(xml)
        uuid, parent = request.findtext(".//uuid", ""), request.findtext("parent", "")
        kind = next(request.iter("type")).get("id")
        name = f"mdev_{uuid.replace('-', '_')}"
        if name not in connection.mdev_info.devices:
            card = connection.pci_info.devices[parent]
            count = re.compile(rf"(<type id='{kind}'>.*?<availableInstances>)(\d+)")
            card.pci_device = count.sub(lambda m: f"{m[1]}{int(m[2]) - 1}", card.pci_device)
        connection.mdev_info.devices[name] = mdev = Device(
            f"<device><name>{name}</name><parent>{parent}</parent><capability type='mdev'>"
            f"<type id='{kind}'/><uuid>{uuid}</uuid><iommuGroup number='900'/>"
            "</capability></device>"
        )
        return mdev

    connection.nodeDeviceCreateXML = connection.nodeDeviceDefineXML = create_mdev


def keep_definitions(connection: Any) -> None:
    """Have each domain answer with the XML that defined it. Nova 29's fake drops PCI devices."""
    define = connection.defineXML

    def define_and_keep(xml: str) -> Any:
        domain = define(xml)
        domain.XMLDesc = lambda flags=0: xml
        return domain

    connection.defineXML = define_and_keep
