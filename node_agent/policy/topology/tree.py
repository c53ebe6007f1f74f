"""The NUMA nodes, root buses and PCIe switches above the GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from node_agent.model.gpu import Gpu


@dataclass(slots=True)
class Branch:
    """A node of the tree: a NUMA node, a root bus, a switch or, as a leaf, a GPU."""

    label: str
    gpu: Gpu | None = None
    children: list["Branch"] = field(default_factory=list)

    def leaves(self) -> Iterator[Gpu]:
        if self.gpu:
            yield self.gpu
        for child in self.children:
            yield from child.leaves()


def build(gpus: Sequence[Gpu]) -> list[Branch]:
    """Build the tree, and return its NUMA nodes."""
    top = Branch("")
    for gpu in sorted(gpus, key=lambda gpu: (gpu.numa_node is None, gpu.numa_node or 0)):
        here = top
        for label in _ancestors(gpu):
            if not (branch := next((each for each in here.children if each.label == label), None)):
                here.children.append(branch := Branch(label))
            here = branch
        here.children.append(Branch(str(gpu.address), gpu))
    return top.children


def _ancestors(gpu: Gpu) -> Iterator[str]:
    """Yield the labels above a GPU. Below a root port, each switch appears as two bridges."""
    yield "NUMA node unknown" if gpu.numa_node is None else f"NUMA node {gpu.numa_node}"
    yield from (f"root {bus.removeprefix('pci')}" for bus in gpu.upstream[:1])
    yield from (f"switch {bridge}" for bridge in gpu.upstream[2::2])
