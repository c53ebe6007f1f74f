"""Devices as their vendors describe them in files."""

from dataclasses import dataclass

from node_agent.model.finding import Finding
from node_agent.model.pci import PciAddress


@dataclass(frozen=True, slots=True)
class PeerLink:
    """A direct link to other devices of the same vendor, which are named by minor number."""

    minors: tuple[int, ...]
    type: str


@dataclass(frozen=True, slots=True)
class VendorDevice:
    """One accelerator as a vendor's file describes it."""

    file: str
    vendor: str
    model: str
    uuid: str
    minor: int | None = None
    resources: tuple[tuple[str, str], ...] = ()
    links: tuple[PeerLink, ...] = ()
    must_honor_partition: bool = False
    address: PciAddress | None = None
    numa_node: int | None = None
    socket: int | None = None
    pcie: str | None = None
    healthy: bool | None = None
    error_code: str = ""
    error_message: str = ""

    @property
    def complaint(self) -> str:
        return ": ".join(filter(None, (self.error_code, self.error_message))) or "no reason given"


@dataclass(frozen=True, slots=True)
class VendorReading:
    """The devices in all the vendors' files, and what is wrong with the files."""

    devices: tuple[VendorDevice, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def addresses(self) -> frozenset[PciAddress]:
        return frozenset(each.address for each in self.devices if each.address)

    def at(self, address: PciAddress) -> VendorDevice | None:
        return next((each for each in self.devices if each.address == address), None)
