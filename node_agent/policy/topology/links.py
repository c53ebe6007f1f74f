"""Works out each pair's link as nvidia-smi would name it, from sysfs and from saved files."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from node_agent.model import topology as names
from node_agent.model.gpu import Gpu
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.text import counted
from node_agent.model.topology import Link, SavedLinks, Topology
from node_agent.policy import memo
from node_agent.policy.catalogue import NVIDIA
from node_agent.status import TopologyRow

_Pair = tuple[PciAddress, PciAddress]
_Bond = tuple[str, int]
_Bonds = dict[_Pair, _Bond]

_MAX_CLIQUES = 16
"""The capability that carries a clique's id to the guest has four bits for it."""


class _Place(NamedTuple):
    """All of a card that its PCIe paths depend on."""

    address: PciAddress
    upstream: tuple[str, ...]
    numa_node: int | None


def of(host: Host) -> Topology:
    bonds, problem = _vendor_bonds(host), None
    if saved := host.saved_links:
        problem = saved.problem or _add_nvlinks(saved, host.gpus, bonds)
    one_node = len(host.hardware.numa_nodes) == 1

    places = tuple(_Place(gpu.address, gpu.upstream, gpu.numa_node) for gpu in host.gpus)
    return _topology(places, frozenset(bonds.items()), one_node, problem)


@functools.lru_cache(maxsize=1)
def _topology(
    places: tuple[_Place, ...],
    bonded: frozenset[tuple[_Pair, _Bond]],
    one_node: bool,
    problem: str | None,
) -> Topology:
    bonds = dict(bonded)

    def link(one: _Place, other: _Place) -> Link:
        path = names.SELF if one is other else _pcie_path(one, other, one_node)
        label, count = bonds.get((one.address, other.address), (path, 0))
        return Link(label, names.PCIE_SCORES[path] + count * names.BOND_SCORE)

    links = tuple(tuple(link(one, other) for other in places) for one in places)
    return Topology(tuple(place.address for place in places), links, problem)


def _pcie_path(one: _Place, other: _Place, one_node: bool) -> str:
    """Name the PCIe path between two GPUs. Two unknown NUMA nodes count as different ones."""
    pairs = zip(one.upstream, other.upstream, strict=False)
    shared = next(
        (n for n, (a, b) in enumerate(pairs) if a != b), min(len(one.upstream), len(other.upstream))
    )
    if shared == 0:
        together = one_node or (one.numa_node is not None and one.numa_node == other.numa_node)
        return names.NODE if together else names.SYS
    if shared == 1 and not one.address.shares_slot(other.address):
        return names.PHB
    below = max(len(one.upstream), len(other.upstream)) - shared
    return names.PIX if below <= 1 else names.PXB


def cliques(topology: Topology) -> list[int | None]:
    """Return each GPU's clique id. No link within a clique crosses between NUMA nodes."""
    groups: list[list[int]] = []
    ids: list[int | None] = []
    for index, row in enumerate(topology.labels):
        fitting = (n for n, group in enumerate(groups) if all(row[i] != names.SYS for i in group))
        number = next(fitting, len(groups))
        if number == len(groups):
            groups.append([])
        groups[number].append(index)
        ids.append(number if number < _MAX_CLIQUES else None)
    return ids


@memo.per_host
def describe(topology: Topology) -> list[TopologyRow]:
    rows = zip(topology.gpus, topology.labels, cliques(topology), strict=True)
    return [
        TopologyRow(pci_address=str(gpu), clique=clique, links=" ".join(labels))
        for gpu, labels, clique in rows
    ]


def _add_nvlinks(saved: SavedLinks, gpus: Sequence[Gpu], bonds: _Bonds) -> str | None:
    """Add the saved NVLinks to `bonds`, or return why they do not fit this host.

    nvidia-smi numbers the cards that its driver has, in the order of their addresses.
    """
    every = [gpu for gpu in gpus if gpu.id.vendor == NVIDIA]
    cards = every if len(every) == len(saved.cells) else [g for g in every if g.driver == "nvidia"]
    if len(cards) != len(saved.cells):
        return (
            f"{saved.path} describes {counted(len(saved.cells), 'GPU')}, and this host has "
            f"{len(every)} of NVIDIA's."
        )
    for one, row in zip(cards, saved.cells, strict=True):
        for other, cell in zip(cards, row, strict=True):
            if cell.startswith("NV"):
                bonds[one.address, other.address] = cell, int(cell[2:])
    return None


def _vendor_bonds(host: Host) -> _Bonds:
    by_minor = {(d.vendor, d.minor): d.address for d in host.vendor.devices if d.address}
    bonds: _Bonds = {}
    for device in host.vendor.devices:
        for link in device.links:
            for peer in (by_minor.get((device.vendor, minor)) for minor in link.minors):
                if device.address and peer and peer != device.address:
                    bonds[device.address, peer] = bonds[peer, device.address] = _label(link.type), 1
    return bonds


def _label(link_type: str) -> str:
    """Return a short label for a vendor's link type that cannot be mistaken for a PCIe path."""
    word = re.sub(r"[^A-Za-z0-9]", "", link_type).upper()[:8]
    if word == "NVLINK":
        return "NV1"
    return word if word and word not in names.PCIE_SCORES else "P2P"
