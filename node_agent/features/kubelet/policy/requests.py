"""Answers to the kubelet's requests: which units it should take, and what a container gets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from node_agent.features.fabric.model import Board, Strategy
from node_agent.features.fabric.policy import strategies
from node_agent.features.kubelet.model import ContainerAllocation, Resource, Unit
from node_agent.model.errors import BadInput, Refused
from node_agent.model.text import counted, listed, one_line
from node_agent.model.topology import Topology
from node_agent.policy.topology import picker


def look_up(resource: Resource, ids: Sequence[str]) -> list[Unit]:
    if unknown := [one_line(each, 63) for each in ids if each not in resource.units]:
        cause = f"{resource.name} has no device {listed(map(repr, unknown))}"
        raise BadInput("UnknownDevice", cause, f"It has {listed(resource.units, 16) or 'none'}.")
    if repeated := [each for each, count in Counter(ids).items() if count > 1]:
        raise BadInput("RepeatedDevice", f"{listed(repeated)} is asked for twice", "")
    return [resource.units[each] for each in ids]


def allocation(resource: Resource, units: Sequence[Unit]) -> ContainerAllocation:
    """Return what a container gets for these units.

    It names only the requested addresses: KubeVirt would give a sibling function another's slot.
    """
    suffix = resource.name.upper().replace("/", "_").replace(".", "_")
    addresses: dict[str, list[str]] = {}
    for unit in units:
        prefix = "MDEV_PCI_RESOURCE" if unit.is_mdev else "PCI_RESOURCE"
        addresses.setdefault(f"{prefix}_{suffix}", []).extend(unit.addresses)
    nodes = dict.fromkeys(node for unit in units for node in unit.nodes)
    return ContainerAllocation(
        {name: ",".join(each) for name, each in addresses.items()}, tuple(nodes)
    )


def closest(
    units: Sequence[Unit], required: Sequence[Unit], size: int, topology: Topology
) -> list[Unit]:
    """Pick the best linked whole cards, or vGPUs from the card that has the fewest left."""
    if any(unit.id != str(unit.cards[0]) for unit in units):
        left = Counter(unit.cards for unit in units)
        return sorted(units, key=lambda u: (u not in required, left[u.cards], u.cards, u.id))[:size]
    by_place = {topology.gpus.index(unit.cards[0]): unit for unit in units}
    scores = [[link.score for link in row] for row in topology.links]
    needed = [place for place, unit in by_place.items() if unit in required]
    return [by_place[place] for place in picker.pick(scores, by_place, size, needed).gpus]


@dataclass(frozen=True, slots=True)
class PartitionChooser:
    """Chooses units by the fabric's strategy. `free` has the free partitions of every size."""

    board: Board
    free: Sequence[int]
    strategy: Strategy
    topology: Topology

    def disjoint(self, units: Sequence[Unit], required: Sequence[Unit], size: int) -> list[Unit]:
        """Choose `size` partitions that do not overlap each other."""
        table, chosen = self.board.table, list(required)
        by_number = {unit.partition: unit for unit in units}
        width = len(table[units[0].partition or 0])
        while len(chosen) < size:
            taken = self.board.modules_in(unit.partition or 0 for unit in chosen)
            free = [n for n in {*self.free, *by_number} if n is not None and not table[n] & taken]
            found = [by_number[n] for n in self._ranked(free, width) if n in by_number]
            if not found:
                cause = f"There are no {size} disjoint free partitions of {counted(width, 'GPU')}"
                raise Refused("NoPartitionFree", cause, "See `node-agent fabric list`.")
            chosen.append(found[0])
        return chosen

    def gpus_of_one(self, units: Sequence[Unit], required: Sequence[Unit], size: int) -> list[Unit]:
        """Choose `size` GPUs that form one partition."""
        board = self.board
        by_gpu = {unit.cards[0]: unit for unit in units}
        within = [n for n in self.free if board.table[n] <= board.modules_of(by_gpu)]
        needed = board.modules_of(unit.cards[0] for unit in required)
        for number in self._ranked(within, size):
            if needed <= board.table[number]:
                return [by_gpu[gpu] for gpu in board.gpus(board.table[number])]
        cause = f"No NVSwitch partition of {counted(size, 'GPU')} is free"
        raise Refused("NoPartitionFree", cause, f"The board's sizes are {listed(board.sizes, 16)}.")

    def _ranked(self, free: Sequence[int], size: int) -> list[int]:
        return strategies.ranked(self.strategy, self.board, free, size, lambda: self.topology)
