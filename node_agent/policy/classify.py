"""Which PCI functions are GPUs."""

from dataclasses import dataclass

from node_agent.model.pci import PciId
from node_agent.policy.catalogue import AMD, HABANA, HUAWEI, INTEL, MODELS, NVIDIA, VENDORS

_DISPLAY, _ACCELERATOR = 0x03, 0x12
_COPROCESSOR = 0x0B40
_HOST_CLASSES = (0x01, 0x02, 0x06, 0x0C)  # Storage, network, bridge, serial bus.

# ATI's ES1000, Rage XL and Radeon 7000 are server consoles under a GPU vendor's id.
_CONSOLES = frozenset(
    PciId(AMD, product) for product in ("515e", "515f", "5969", "474d", "474f", "4752", "5159")
)


@dataclass(frozen=True, slots=True)
class GpuRules:
    """The test for which functions are GPUs, with the ids that the site includes or excludes."""

    include: frozenset[PciId] = frozenset()
    exclude: frozenset[PciId] = frozenset()
    described: frozenset[str] = frozenset()
    """Addresses at which a vendor's file has an accelerator, whatever its class."""

    def could_be_gpu(self, pci_class: int) -> bool:
        """Whether this class could be a GPU's. Most cannot, so their ids need not be read."""
        return (
            pci_class >> 8 in (_DISPLAY, _ACCELERATOR)
            or pci_class == _COPROCESSOR
            or bool(self.include)
        )

    def rules_out(self, pci_id: PciId) -> bool:
        """Whether the configuration excludes a card that was counted as a GPU earlier."""
        return pci_id in self.exclude or not (pci_id.vendor in VENDORS or pci_id in self.include)

    def may_be_described(self, pci_id: PciId, pci_class: int) -> bool:
        """Whether a vendor's file may declare this function an accelerator.

        A wrong bus id in the file must not offer the host's disk, network card or bridge to guests.
        """
        return pci_id not in self.exclude and pci_class >> 8 not in _HOST_CLASSES

    def is_gpu(self, pci_id: PciId, pci_class: int) -> bool:
        """Whether the class and ids are a GPU's. A VF passes too: only `physfn` tells it apart."""
        if pci_id in self.exclude:
            return False
        if pci_id in self.include:
            return True
        if pci_class >> 8 == _DISPLAY:
            return pci_id.vendor in (NVIDIA, AMD, INTEL) and pci_id not in _CONSOLES
        if pci_class >> 8 == _ACCELERATOR:
            # Intel's FPGAs and NPUs have this class too, and so have Kunpeng's ZIP engines.
            ascend = pci_id.vendor == HUAWEI and pci_id.product.startswith("d")
            return ascend or pci_id.vendor in (NVIDIA, AMD, HABANA) or pci_id in MODELS
        return pci_class == _COPROCESSOR and pci_id in MODELS
