"""A PCI function's driver, and what it was before the agent changed it."""

from dataclasses import dataclass

from node_agent.model.pci import PciAddress


@dataclass(frozen=True, slots=True)
class Binding:
    """The driver and the `driver_override` of a PCI function."""

    driver: str | None
    override: str | None


@dataclass(frozen=True, slots=True)
class Member:
    """The current state of a function in a GPU's IOMMU group."""

    address: PciAddress
    pci_class: int | None
    driver: str | None
    override: str | None = None
    is_console: bool = False
    vfs: int = 0
    mdevs: int = 0
    modalias: str | None = None
