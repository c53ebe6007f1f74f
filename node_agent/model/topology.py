"""The links between a host's GPUs."""

from dataclasses import dataclass

from node_agent.model.pci import PciAddress

SELF = "X"
PIX, PXB, PHB, NODE, SYS = "PIX", "PXB", "PHB", "NODE", "SYS"
PCIE_SCORES = {SELF: 0, SYS: 10, NODE: 20, PHB: 30, PXB: 40, PIX: 50}
BOND_SCORE = 100
"""What each NVLink or vendor's link adds to the PCIe path's score. All scores are NVIDIA's."""


@dataclass(frozen=True, slots=True)
class Link:
    """The connection between two GPUs: its label in `nvidia-smi topo -m`, and its score."""

    label: str
    score: int


@dataclass(frozen=True, slots=True)
class Topology:
    """The matrix of links. Its rows and columns are in the order of `gpus`."""

    gpus: tuple[PciAddress, ...] = ()
    links: tuple[tuple[Link, ...], ...] = ()
    problem: str | None = None
    """Why the saved NVLink matrix could not be used."""

    @property
    def labels(self) -> list[list[str]]:
        return [[link.label for link in row] for row in self.links]


@dataclass(frozen=True, slots=True)
class SavedLinks:
    """The GPU cells of a saved `nvidia-smi topo -m`, or why the file cannot be read."""

    path: str
    cells: tuple[tuple[str, ...], ...] = ()
    problem: str | None = None
