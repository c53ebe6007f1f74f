"""What the vendors' files add to a host."""

from collections.abc import Iterator
from dataclasses import replace

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Gpu
from node_agent.model.host import Hardware, Host
from node_agent.model.text import sentence
from node_agent.model.vendor import VendorDevice, VendorReading
from node_agent.policy import catalogue
from node_agent.policy.traits import FLAVOR_TRAITS, custom_name

_MAX_TRAIT_LENGTH = 255


def enrich(hardware: Hardware, reading: VendorReading) -> Hardware:
    """Name the cards after their vendors' files.

    A card that is in the catalogue keeps its name, so that it has the same trait on every host.
    """

    def named(gpu: Gpu) -> Gpu:
        device = reading.at(gpu.address)
        if device is None or catalogue.model_name(gpu.id, gpu.subsystem):
            return gpu
        vendor = catalogue.VENDORS.get(gpu.id.vendor, device.vendor)
        return replace(gpu, vendor=vendor, model=device.model, vendors_trait=trait(device))

    return replace(hardware, gpus=tuple(map(named, hardware.gpus))) if reading.devices else hardware


def trait(device: VendorDevice) -> str | None:
    """Return the device's model trait, or None if it is empty or looks like the agent's own."""
    name = custom_name(device.vendor, device.model)[:_MAX_TRAIT_LENGTH].rstrip("_")
    reserved = name in FLAVOR_TRAITS or name.startswith("CUSTOM_GPU_")
    return None if reserved or name == "CUSTOM" else name


def without_address(host: Host) -> list[VendorDevice]:
    """Return the vendors' devices that have no PCI address."""
    return [each for each in host.vendor.devices if each.address is None]


def findings(host: Host) -> Iterator[Finding]:
    yield from host.vendor.findings
    for device in host.vendor.devices:
        if device.address and device.address not in host.hardware.possible_gpus:
            message = (
                f"{device.file} puts {device.uuid} at {device.address}, where there is no GPU."
            )
            yield Finding(Code.VENDOR_DEVICE_ABSENT, device.address, message, "Correct its busID.")
        elif device.address is None and device.healthy is False:
            message = sentence(
                f"{device.file} says that {device.uuid} is unhealthy: {device.complaint}"
            )
            yield Finding(Code.GPU_UNHEALTHY, None, message, "Without a busID it cannot be fenced.")
