"""Why a unit cannot be given to a pod, whatever its plugin."""

from collections.abc import Collection, Iterable

from node_agent.features.kubelet.model import FABRIC
from node_agent.features.kubelet.policy import pods
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.holdings import held_cards


class Fitness:
    def __init__(self, snapshot: Snapshot, joined: Collection[PciAddress] = ()) -> None:
        """`joined` are the GPUs that an active NVSwitch partition links to others."""
        self.snapshot = snapshot
        self.gpus = {gpu.address: gpu for gpu in snapshot.host.gpus}
        self._joined = joined
        self._uses = list(pods.uses(snapshot))
        self._guests = [(g, each) for g, held in held_cards(snapshot).items() for each in held]

    def numa_nodes(self, cards: Iterable[PciAddress]) -> tuple[int, ...]:
        verdicts = self.snapshot.health.gpus
        nodes = {verdicts[card].numa_node for card in cards if card in verdicts}
        return tuple(sorted(node for node in nodes if node is not None))

    def is_held(self, resource: str, device: str) -> bool:
        return any(use.resource == resource and device in use.ids for use in self._uses)

    def fault(self, cards: Iterable[PciAddress], plugin: str) -> str | None:
        """By the fence, so that the hold-down, `max_fenced` and `fencing = report` apply."""
        health = self.snapshot.health
        for card in cards:
            if card in health.fenced:
                return f"{card} is fenced"
            if card in health.silent or card not in self.gpus:
                return f"{card} does not answer"
            if self.snapshot.served.get(card) != plugin:
                return f"{card} is not this plugin's alone"
        return None

    def rival(
        self, resource: str, device: str, cards: Iterable[PciAddress], whole: bool = True
    ) -> str | None:
        """Never for one that a pod has: a kubelet that restarts could refuse that pod."""
        if self.is_held(resource, device):
            return None
        if self.snapshot.lifecycle.decommission:
            return "the host is decommissioned"
        if self.snapshot.host.nova.obstacle:
            return "nova.conf cannot be followed, so it may be Nova's"
        libvirt, wanted = self.snapshot.host.libvirt, set(cards)
        # The last known guests serve while libvirt restarts.
        if libvirt.problem and libvirt.view is None:
            return "the guests are unknown: start libvirt, or set [libvirt] enabled = false"
        if any(
            card in self._joined and self.snapshot.served.get(card) != FABRIC for card in wanted
        ):
            return "an active NVSwitch partition links it to other GPUs"
        for use in self._uses:
            if use.gpus & wanted and (whole or use.whole or device in use.ids):
                return f"the pod {use.pod} has it as {use.resource}"
        for guest, held in self._guests:
            its_part = device == (held.mdev or str(held.function))
            its_card = held.function == held.gpu and not held.mdev
            if held.gpu in wanted and (whole or its_card or its_part):
                return f"the guest {guest} has it"
        return None
