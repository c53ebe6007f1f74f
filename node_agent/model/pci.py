"""PCI addresses, ids and functions."""

import abc
import functools
import re
from dataclasses import dataclass
from typing import Any, Self

# VMD domains have five digits, and nvidia-smi pads the domain to eight.
_ADDRESS = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}):([01][0-9a-f])\.([0-7])")
_NODE_DEVICE = re.compile(r"pci_([0-9a-f]{4,8})_([0-9a-f]{2})_([01][0-9a-f])_([0-7])")
_ID = re.compile(r"(?:0x)?([0-9a-f]{4}):(?:0x)?([0-9a-f]{4})")

ISOLATE = "Use another slot, or turn ACS on in the firmware."
"""The remedy for a GPU whose IOMMU group holds a device that the host uses."""
TURN_IOMMU_ON = (
    "Turn the IOMMU on in the firmware: AMD-Vi on AMD, the SMMU on Arm, or VT-d on Intel, which "
    "also needs intel_iommu=on."
)
MORE_ADDRESS_SPACE = (
    "Turn Above 4G Decoding on in the firmware and widen its MMIO window, or boot with pci=realloc "
    "and without pci=nocrs or pci=realloc=off."
)

_PCI_BRIDGES = (0x0604, 0x0609)


@functools.total_ordering
class Identifier(abc.ABC):
    """An immutable value with several parts, which documents hold as one string."""

    __slots__ = ("_parts",)
    _parts: tuple[Any, ...]

    @classmethod
    @abc.abstractmethod
    def parse(cls, text: str) -> Self:
        """Read the string form, or raise ValueError."""

    def __eq__(self, other: object) -> bool:
        # isinstance is slow for an abstract class, and a large host compares 50,000 in a scan.
        return self._parts == getattr(other, "_parts", None)

    def __lt__(self, other: Self) -> bool:
        return self._parts < other._parts

    def __hash__(self) -> int:
        return hash(self._parts)

    def __repr__(self) -> str:
        return f"<{self}>"


class PciAddress(Identifier):
    """Where a PCI function sits, such as 0000:84:00.0."""

    __slots__ = ("_text", "bus", "domain", "function", "slot")

    def __init__(self, domain: int, bus: int, slot: int, function: int) -> None:
        self._parts = self.domain, self.bus, self.slot, self.function = domain, bus, slot, function
        self._text = f"{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"

    @classmethod
    @functools.lru_cache(maxsize=8192)  # The same object also compares more quickly.
    def parse(cls, text: str) -> Self:
        found = _ADDRESS.fullmatch(text.lower())
        if not found:
            raise ValueError(f"{text!r} is not a PCI address such as 0000:84:00.0")
        return cls(*(int(part, 16) for part in found.groups()))

    @classmethod
    def parse_typed(cls, text: str) -> Self:
        """Parse an address that a person typed. It may lack the domain, as lspci's do."""
        text = text.strip()
        return cls.parse(f"0000:{text}" if re.fullmatch(r"\w\w:\w\w\.\w", text) else text)

    @classmethod
    def from_node_device(cls, name: str) -> Self | None:
        found = _NODE_DEVICE.fullmatch(name)
        return cls(*(int(part, 16) for part in found.groups())) if found else None

    @classmethod
    def find_all(cls, text: str) -> list[Self]:
        """Return the addresses that a text names, as they are or in libvirt's spelling."""
        found = (*_ADDRESS.findall(text.lower()), *_NODE_DEVICE.findall(text))
        return [cls(*(int(part, 16) for part in parts)) for parts in found]

    @property
    def node_device(self) -> str:
        """libvirt's name for this function."""
        return f"pci_{self.domain:04x}_{self.bus:02x}_{self.slot:02x}_{self.function:x}"

    @property
    def fields(self) -> list[str]:
        """The domain, bus, slot and function, in zero-padded hex."""
        return str(self).replace(".", ":").split(":")

    def shares_slot(self, other: "PciAddress") -> bool:
        return (self.domain, self.bus, self.slot) == (other.domain, other.bus, other.slot)

    def __str__(self) -> str:
        return self._text


class PciId(Identifier):
    """A vendor id and a product id, each of four lower-case hex digits."""

    __slots__ = ("product", "vendor")

    def __init__(self, vendor: str, product: str) -> None:
        self._parts = self.vendor, self.product = vendor, product

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _ID.fullmatch(text.strip().lower())
        if not found:
            raise ValueError(f"{text!r} is not a vendor:product id such as 10de:20b5")
        return cls(*found.groups())

    def __str__(self) -> str:
        return f"{self.vendor}:{self.product}"


@dataclass(frozen=True, slots=True)
class PciFunction:
    """Any function of the host, GPU or not."""

    address: PciAddress
    id: PciId
    physfn: PciAddress | None = None
    sriov_capable: bool = False


@dataclass(frozen=True, slots=True)
class GroupMember:
    """A function that shares a GPU's IOMMU group."""

    address: PciAddress
    pci_class: int | None
    """Base class and subclass, such as 0x0403."""
    driver: str | None

    @property
    def is_bridge(self) -> bool:
        return self.pci_class in _PCI_BRIDGES

    @property
    def blocks_vfio(self) -> bool:
        """Whether it is bound to a host driver, which keeps the whole group from guests."""
        return bool(self.driver) and not self.is_bridge and not is_passthrough_driver(self.driver)


@dataclass(frozen=True, slots=True)
class IommuGroup:
    """A GPU's IOMMU group. `others` are its members apart from the GPU."""

    number: int
    others: tuple[GroupMember, ...] = ()


def is_vfio_driver(driver: str | None) -> bool:
    """Whether the driver is vfio-pci or one of its variant drivers."""
    return (driver or "").replace("_", "-").endswith("vfio-pci")


def is_passthrough_driver(driver: str | None) -> bool:
    """Whether the driver is a VFIO driver, or pci-stub, which parks a device for VFIO."""
    return is_vfio_driver(driver) or is_stub_driver(driver)


def is_stub_driver(driver: str | None) -> bool:
    return driver in ("pci-stub", "pci_stub")


def host_device_kind(pci_class: int | None) -> str | None:
    """Name the kind of device if it is one that the host may need, and so must not go to VFIO."""
    return {0x01: "disk controller", 0x02: "network card"}.get((pci_class or 0) >> 8)
