"""The links between a host's GPUs."""

from dataclasses import dataclass

from node_agent.model.pci import PciAddress

SELF = "X"
PIX, PXB, PHB, NODE, SYS = "PIX", "PXB", "PHB", "NODE", "SYS"
PCIE_SCORES = {SELF: 0, SYS: 10, NODE: 20, PHB: 30, PXB: 40, PIX: 50}
BOND_SCORE = 100
"""For each NVLink, or a vendor's own link, on top of the PCIe path's. These are NVIDIA's scores."""


@dataclass(frozen=True, slots=True)
class Link:
    label: str
    score: int


@dataclass(frozen=True, slots=True)
class Topology:
    gpus: tuple[PciAddress, ...] = ()
    links: tuple[tuple[Link, ...], ...] = ()
    problem: str | None = None
    """Why the saved NVLinks are not part of it."""

    @property
    def labels(self) -> list[list[str]]:
        return [[link.label for link in row] for row in self.links]


@dataclass(frozen=True, slots=True)
class SavedLinks:
    """The GPUs' part of `nvidia-smi topo -m`, or why it cannot be had."""

    path: str
    cells: tuple[tuple[str, ...], ...] = ()
    problem: str | None = None
