"""How each GPU is offered where the agent owns the provider tree and there is no nova.conf."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from node_agent.model.gpu import Gpu
from node_agent.model.snapshot import VGPU, Offer, SeenGpu
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy.capacity import available_instances
from node_agent.policy.nova.matching import default_class


@dataclass(frozen=True, slots=True)
class Decision:
    offers: tuple[Offer, ...] = ()
    why_not: str | None = None


def awaits_driver(gpu: Gpu, seen: SeenGpu) -> bool:
    return seen.vgpu and not gpu.has_vgpu


def decide(gpu: Gpu, seen: SeenGpu, backend: str | None, mdev_types: Sequence[str]) -> Decision:
    if gpu.mdev_types:
        if backend == CLOUD_HYPERVISOR:
            return Decision(why_not="it is set up for mdevs, which Cloud Hypervisor cannot attach")
        return _as_vgpu(gpu, mdev_types)
    if awaits_driver(gpu, seen):
        return Decision(why_not="its vGPU types are missing: is the driver loaded?")
    if gpu.iommu_group is None:
        return Decision(why_not="it has no IOMMU group: turn the IOMMU on")
    return Decision((Offer(gpu.address, gpu.address, default_class(gpu.id), 1),))


def _as_vgpu(gpu: Gpu, preferred: Sequence[str]) -> Decision:
    """One provider per parent, as Nova has it, and together no more than the card can carry."""
    kinds = {kind.name: kind for kind in gpu.mdev_types}
    card_type = _commonest([mdev.type for mdev in gpu.mdevs], preferred) or next(
        (name for name in preferred if name in kinds), None
    )
    if card_type not in kinds:
        return Decision(why_not="it has no mdev yet, and none of [placement] mdev_types fits it")
    room = available_instances(gpu, kinds[card_type]) or 0
    offers = []
    for parent in gpu.mdev_parents:
        name = _commonest([mdev.type for mdev in parent.mdevs], preferred) or card_type
        available = parent.mdev_available.get(name, 0)
        if available is None:
            continue  # The card is incomplete, so this parent's provider stays as it is.
        free = min(available, room) if name == card_type else 0
        room -= free
        if total := free + parent.count_mdevs(name):
            offers.append(Offer(gpu.address, parent.address, VGPU, total, name))
    return Decision(tuple(offers), None if offers else f"it can create no {card_type} now")


def _commonest(names: Sequence[str | None], preferred: Sequence[str]) -> str | None:
    counts = Counter(filter(None, names))

    def rank(name: str) -> tuple[int, int, str]:
        return -counts[name], preferred.index(name) if name in preferred else len(preferred), name

    return min(counts, key=rank, default=None)
