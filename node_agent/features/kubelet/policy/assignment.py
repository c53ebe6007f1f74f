"""Which plugins would offer each GPU. The core settles a GPU that has several owners."""

from collections.abc import Iterator

from node_agent.features.fabric.model import Board
from node_agent.features.kubelet.model import FABRIC, OWNERS, TOPOLOGY, VFIO, KubeletRules
from node_agent.features.kubelet.policy import vfio
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Owner
from node_agent.policy.catalogue import NVIDIA

_ANY_PLUGIN = Owner("a device plugin")


def claims(snapshot: Snapshot, rules: KubeletRules) -> Iterator[tuple[PciAddress, Owner]]:
    """Yield (card, plugin) pairs."""
    board = snapshot.host.reading(Board)
    for gpu in snapshot.host.gpus:
        for_containers = not (is_passthrough_driver(gpu.driver) or gpu.has_vgpu or gpu.vfs)
        by_default = {
            VFIO: any(True for _ in vfio.kinds(gpu)),
            TOPOLOGY: gpu.id.vendor == NVIDIA and for_containers,
            FABRIC: bool(board and gpu.address in board.modules),
        }
        for plugin, usually in by_default.items():
            named = rules.gpus.get(plugin)
            if plugin in rules.plugins and (usually if named is None else gpu.address in named):
                yield gpu.address, OWNERS[plugin]
    # Without Nova, a card that has vanished must be a plugin's, though no plugin lists it.
    for address, verdict in snapshot.health.gpus.items():
        if snapshot.host.nova.absent and not verdict.present:
            yield address, _ANY_PLUGIN
