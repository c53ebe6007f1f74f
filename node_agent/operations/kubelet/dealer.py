"""Keeps the plugins' resources current, and gives their units out."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from oslo_config import cfg

from node_agent.conf import kubelet
from node_agent.host import nvidia_driver
from node_agent.host.sysroot import open_sysroot
from node_agent.model.errors import BadInput, Refused, Unreachable
from node_agent.model.fabric import Snapshot, Strategy
from node_agent.model.intent import Intent
from node_agent.model.kubelet import FABRIC, TOPOLOGY, Grant, Resource, Unit
from node_agent.model.text import listed
from node_agent.operations.fabric.keeper import Keeper
from node_agent.operations.kubelet import partitions
from node_agent.policy.fabric import facts
from node_agent.policy.kubelet import fabric, requests, resources
from node_agent.policy.topology import links
from node_agent.publish.publisher import Latest

LOG = logging.getLogger(__name__)


class Dealer:
    def __init__(
        self,
        conf: cfg.ConfigOpts,
        keeper: Keeper | None,
        snapshot: Latest[Snapshot],
        on_allocation: Callable[[], None],
        is_current: Callable[[], bool],
    ) -> None:
        self.resources: Latest[dict[str, Resource]] = Latest()
        self._conf = conf
        self._rules = kubelet.rules(conf)
        self._root = open_sysroot(conf.discovery.sysroot)
        self._keeper = keeper
        self._snapshot = snapshot
        self._on_allocation = on_allocation
        self._is_current = is_current
        self._intent: Intent | None = None
        self._lock = threading.Lock()
        snapshot.subscribe(self._update)

    def after_look(self, intent: Intent) -> None:
        earlier, self._intent = self._intent, intent
        if intent != earlier:
            self._update()

    def resource(self, name: str) -> Resource:
        """One whose last unit has gone stays, empty."""
        return (self.resources.value or {})[name]

    def prefer(
        self, name: str, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        resource, intent = self.resource(name), self._intent
        needed = requests.look_up(resource, required)
        units = list(dict.fromkeys((*needed, *requests.look_up(resource, available))))
        if not max(len(needed), 1) <= size <= len(units):
            cause = f"{size} devices cannot be chosen among {len(units)}, with {len(needed)} given"
            raise BadInput("BadSize", cause, "")
        # The kubelet may not have heard yet of one that has just failed.
        if len(sound := [each for each in units if not each.problem or each in needed]) >= size:
            units = sound
        assert intent
        topology = links.of(intent.host)
        if resource.plugin != FABRIC:
            return [each.id for each in requests.closest(units, needed, size, topology)]
        snapshot, known = self._snapshot.wait(), facts.of(intent)
        if self._rules.per_gpu:
            cards = [each.cards[0] for each in units]
            snapshot, known = fabric.without_pods_on(snapshot, known, cards)
        free = [n for n in snapshot.board.table if not fabric.obstacle(snapshot, known, n)]
        strategy = Strategy(self._conf.fabric.strategy)
        chooser = requests.Partitioner(snapshot.board, free, strategy, topology)
        choose = chooser.whole if self._rules.per_gpu else chooser.apart
        return [each.id for each in choose(units, needed, size)]

    def allocate(self, name: str, containers: Sequence[Sequence[str]]) -> list[Grant]:
        """All of them or none."""
        resource = self.resource(name)
        if not self._is_current():
            raise Unreachable("NotReady", "The host cannot be read now", "See the agent's log.")
        if not all(containers):
            raise BadInput("NoDevice", "A container asks for no device", "")
        for unit in requests.look_up(resource, [each for ids in containers for each in ids]):
            if unit.problem:
                cause = f"{unit.id} of {name} cannot be given out: {unit.problem}"
                raise Refused("DeviceUnhealthy", cause, "Create the pod again.")
        wanted = [[resource.units[each] for each in ids] for ids in containers]
        if resource.plugin == FABRIC and self._keeper:
            partitions.claim(self._keeper, self._snapshot.wait().board, wanted)
        grants = [self._grant(resource, units) for units in wanted]
        LOG.info("kubelet: gave out %s of %s", listed((i for c in containers for i in c), 16), name)
        self._on_allocation()
        return grants

    def prepare(self, name: str, ids: Sequence[str]) -> None:
        """Before each start of a container. After a reboot the kubelet calls no Allocate."""
        resource = self.resource(name)
        units = requests.look_up(resource, ids)
        if resource.plugin == FABRIC and self._keeper and units:
            partitions.ensure(self._keeper, self._snapshot.wait(), units)

    def _grant(self, resource: Resource, units: Sequence[Unit]) -> Grant:
        if resource.plugin != TOPOLOGY:
            return requests.grant(resource, units)
        names = (nvidia_driver.visible_name(self._root, unit.cards[0]) for unit in units)
        return Grant({"NVIDIA_VISIBLE_DEVICES": ",".join(names)})

    def _update(self) -> None:
        with self._lock:
            intent, snapshot = self._intent, self._snapshot.value
            if intent is None:
                return
            board = intent.host.board
            if board is None:  # Until a look has seen it, its GPUs would seem to be no plugin's.
                snapshot = None
            elif snapshot and not snapshot.board.modules:  # Its units stay, as Unhealthy.
                snapshot = replace(snapshot, board=board)
            earlier = self.resources.value or {}
            emptied = {name: replace(each, units={}) for name, each in earlier.items()}
            self.resources.set(emptied | resources.resources(intent, self._rules, snapshot))
