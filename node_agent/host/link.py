"""Reads a card's PCIe link as it is this moment, for a person. Its speed changes with the load."""

from node_agent.host import timeouts
from node_agent.host.attributes import Attributes
from node_agent.host.power import is_suspended
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.pci import PciAddress


def describe(root: Sysroot, card: PciAddress) -> str | None:
    """Return None for a card that is gone, or that reading its link would wake."""
    attributes, path = Attributes(root), f"{PCI_DEVICES}/{card}"

    def one(kind: str) -> str | None:
        width, speed = (
            attributes.line(f"{path}/{kind}_link_{each}") for each in ("width", "speed")
        )
        if width not in ("1", "2", "4", "8", "12", "16", "32"):
            return None
        return f"x{width} at {speed.removesuffix(' PCIe')}" if speed else f"x{width}"

    def both() -> str | None:
        if is_suspended(attributes, path) or not (now := one("current")):
            return None
        return f"{now}, of at most {most}" if (most := one("max")) not in (None, now) else now

    try:
        return timeouts.read((root.origin, card), both)
    except TimeoutError:
        return None
