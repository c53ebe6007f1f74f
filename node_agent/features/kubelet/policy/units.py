"""Asks the core whether the kubelet may give a unit out, whatever the unit's plugin."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from node_agent.features.kubelet.model import FABRIC, OWNERS
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Obstacle
from node_agent.model.usage import Unit as UsageUnit
from node_agent.policy import usage
from node_agent.policy.usage import Handout


class UnitChecker:
    """Decides the health of units from one snapshot."""

    def __init__(self, snapshot: Snapshot, joined: Collection[PciAddress] = ()) -> None:
        """`joined` are the GPUs that an active NVSwitch partition links to others."""
        self.snapshot = snapshot
        self.gpus = {gpu.address: gpu for gpu in snapshot.host.gpus}
        self._joined = joined
        self._held = {(each.resource, each.device) for each in snapshot.usage.holdings}

    def gpus_of(self, plugin: str) -> list[Gpu]:
        cards = self.snapshot.usage.cards
        return [gpu for gpu in self.gpus.values() if cards[gpu.address].plugin == OWNERS[plugin]]

    def numa_nodes(self, cards: Iterable[PciAddress]) -> tuple[int, ...]:
        verdicts = self.snapshot.health.gpus
        nodes = {verdicts[card].numa_node for card in cards if card in verdicts}
        return tuple(sorted(node for node in nodes if node is not None))

    def is_held(self, resource: str, device: str) -> bool:
        return (resource, device) in self._held

    def obstacle(self, plugin: str, resource: str, device: str, unit: UsageUnit) -> Obstacle | None:
        """Return why the unit is Unhealthy. A pod keeps its unit, unless the card is fenced."""
        is_held = self.is_held(resource, device)
        ask = usage.why_unfit if is_held else usage.why_not_give_out
        if obstacle := ask(self.snapshot.usage, replace(unit, plugin=OWNERS[plugin]), Handout.POD):
            return replace(obstacle, cause=obstacle.cause.rstrip("."))
        if plugin != FABRIC and not is_held and any(c in self._joined for c in unit.cards):
            return Obstacle(
                Reason.PARTITION_ACTIVE, "an active NVSwitch partition links it to other GPUs"
            )
        return None
