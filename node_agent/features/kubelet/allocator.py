"""Keeps the plugins' resources current, and gives their units out."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.features.fabric.controller import FabricController
from node_agent.features.fabric.model import Board, FabricReason, FabricView, Strategy
from node_agent.features.fabric.policy import facts
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.kubelet import partitions
from node_agent.features.kubelet.model import (
    FABRIC,
    TOPOLOGY,
    ContainerAllocation,
    PodDevices,
    Resource,
    Unit,
)
from node_agent.features.kubelet.policy import fabric, requests, resources, startup
from node_agent.features.kubelet.source import PodSource, rules
from node_agent.host import nvidia
from node_agent.model.errors import BadInput, Refused, Unreachable
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.topology import links
from node_agent.threads import Latest

LOG = logging.getLogger(__name__)

_NO_ANSWER_YET = "Fabric Manager has not answered yet"


class DeviceAllocator:
    """Answers the kubelet's requests for every plugin, from the latest snapshot and fabric view."""

    def __init__(self, agent: Agent, fabric: FabricController | None) -> None:
        self.resources: Latest[dict[str, Resource]] = Latest()
        self._agent = agent
        self._rules = rules(agent.settings)
        self._fabric = fabric
        self._view = fabric.view if fabric else Latest[FabricView]()
        self._snapshot: Snapshot | None = None
        self._early: Snapshot | None = None
        self.is_complete = False
        """Whether the resources include all that the plugins will offer of the host as it is."""
        self._lock = threading.Lock()
        self._view.subscribe(self._update)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        earlier, self._snapshot = self._snapshot, snapshot
        if snapshot != earlier:
            self._update()

    def offer_early(self, snapshot: Snapshot) -> None:
        """Offer pods the units that they have already, without waiting for any server.

        The snapshot stands in until the first scan, and its board until Fabric Manager answers.
        """
        self._early = snapshot
        self._update()

    @property
    def pod_devices(self) -> tuple[PodDevices, ...]:
        reading = self._agent.part(PodSource).read()
        return reading.devices if reading else ()

    def resource(self, name: str) -> Resource:
        """Return a resource by name. One whose last unit has gone still exists, empty."""
        return (self.resources.value or {})[name]

    def prefer(
        self, name: str, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        """Return the ids of the best `size` of the available units, with all the required ones."""
        resource, snapshot = self.resource(name), self._snapshot
        if snapshot is None:
            raise _not_ready()
        needed = requests.look_up(resource, required)
        units = list(dict.fromkeys((*needed, *requests.look_up(resource, available))))
        if not max(len(needed), 1) <= size <= len(units):
            cause = f"{size} devices cannot be chosen from {len(units)}, {len(needed)} required"
            raise BadInput("BadSize", cause, "")
        # The kubelet may not have heard yet that a unit has just failed.
        if len(healthy := [each for each in units if not each.problem or each in needed]) >= size:
            units = healthy
        topology = links.of(snapshot.host)
        if resource.plugin != FABRIC:
            return [each.id for each in requests.closest(units, needed, size, topology)]
        view, known = self._view.wait(), facts.of(snapshot)
        if self._rules.per_gpu:
            cards = [each.cards[0] for each in units]
            view, known = fabric.without_pods_on(view, known, cards)
        free = [n for n in view.board.table if not fabric.obstacle(view, known, n)]
        strategy = Strategy(self._agent.settings.of(FabricOptions).strategy)
        chooser = requests.PartitionChooser(view.board, free, strategy, topology)
        choose = chooser.gpus_of_one if self._rules.per_gpu else chooser.disjoint
        return [each.id for each in choose(units, needed, size)]

    def allocate(self, name: str, containers: Sequence[Sequence[str]]) -> list[ContainerAllocation]:
        """Allocate the units of all the containers, or raise and allocate none."""
        resource = self.resource(name)
        if self._agent.scanner.current is None:
            raise _not_ready()
        if not all(containers):
            raise BadInput("NoDevice", "A container asks for no device", "")
        for unit in requests.look_up(resource, [each for ids in containers for each in ids]):
            if unit.problem:
                cause = f"{unit.id} of {name} cannot be given out: {unit.problem}"
                raise Refused("DeviceUnhealthy", cause, "Create the pod again.")
        wanted = [[resource.units[each] for each in ids] for ids in containers]
        if resource.plugin == FABRIC and self._fabric:
            partitions.claim(
                self._fabric, self._agent.changes.report, self._view.wait().board, wanted
            )
        allocations = [self._allocation(resource, units) for units in wanted]
        LOG.info("kubelet: gave out %s of %s", listed((i for c in containers for i in c), 16), name)
        self._agent.part(PodSource).expect_change()
        return allocations

    def prepare(self, name: str, ids: Sequence[str]) -> None:
        """Activate a starting container's partition, since no Allocate follows a reboot."""
        resource = self.resource(name)
        units = requests.look_up(resource, ids)
        if resource.plugin == FABRIC and self._fabric and units:
            partitions.ensure(self._fabric, self._agent.changes.report, self._view.wait(), units)

    def _allocation(self, resource: Resource, units: Sequence[Unit]) -> ContainerAllocation:
        if resource.plugin != TOPOLOGY:
            return requests.allocation(resource, units)
        names = (nvidia.visible_name(self._agent.sources.root, unit.cards[0]) for unit in units)
        return ContainerAllocation({"NVIDIA_VISIBLE_DEVICES": ",".join(names)})

    def _update(self) -> None:
        with self._lock:
            snapshot, view = self._snapshot or self._early, self._view.value
            if snapshot is None:
                return
            board = snapshot.host.reading(Board)
            has_board = view is not None and (board is not None or not view.board.modules)
            if view is None and board and self._early:
                view = FabricView(board, {}, None, (FabricReason.TIMEOUT, _NO_ANSWER_YET))
            if board is None:  # Until a scan has it, the board's GPUs would seem to have no plugin.
                view = None
            elif view and not view.board.modules:  # Keep the board's units, as Unhealthy.
                view = replace(view, board=board)
            earlier = self.resources.value or {}
            emptied = {name: replace(each, units={}) for name, each in earlier.items()}
            offered = resources.resources(snapshot, self._rules, view)
            if snapshot is self._early:
                offered = startup.only_held(offered, self.pod_devices)
            self.resources.set(emptied | offered)
            self.is_complete = has_board or FABRIC not in self._rules.plugins or bool(self._early)


def _not_ready() -> Unreachable:
    return Unreachable("NotReady", "The host cannot be read now", "See the agent's log.")
