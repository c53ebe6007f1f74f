"""How each GPU is offered where the agent owns the provider tree and there is no nova.conf."""

from collections import Counter
from collections.abc import Mapping, Sequence

from node_agent.model.gpu import Gpu, MdevType
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import VGPU, Offer, Offering, SeenGpu
from node_agent.model.virt import CLOUD_HYPERVISOR
from node_agent.policy.capacity import available_instances
from node_agent.policy.nova.matching import default_class


def by_default(
    host: Host, seen: Mapping[PciAddress, SeenGpu], backend: str | None, mdev_types: Sequence[str]
) -> Offering:
    """Offer each card that has mdev types as vGPUs, and any other card whole."""
    offers, why_not = [], {}
    for gpu in host.gpus:
        card = gpu.address
        if gpu.mdev_types and backend == CLOUD_HYPERVISOR:
            why_not[card] = "it is set up for mdevs, which Cloud Hypervisor cannot attach"
        elif gpu.mdev_types:
            if (kind := _card_type(gpu, mdev_types)) is None:
                why_not[card] = (
                    "its mdevs are of a type that its driver does not list"
                    if any(mdev.type for mdev in gpu.mdevs)
                    else "it has no mdev yet, and none of [placement] mdev_types fits it"
                )
            elif found := _as_vgpu(gpu, kind, mdev_types):
                offers += found
            else:
                why_not[card] = f"it can create no {kind.name} now"
        elif awaits_driver(gpu, seen[card]):
            why_not[card] = "its vGPU types are missing: is the driver loaded?"
        elif gpu.iommu_group is None:
            why_not[card] = "it has no IOMMU group: turn the IOMMU on"
        else:
            offers.append(Offer(card, card, default_class(gpu.id), 1))
    return Offering(tuple(offers), why_not)


def awaits_driver(gpu: Gpu, seen: SeenGpu) -> bool:
    """Whether the card's vGPU support has recently gone missing, as when its driver loads late."""
    return seen.vgpu and not gpu.has_vgpu


def _card_type(gpu: Gpu, preferred: Sequence[str]) -> MdevType | None:
    """Return the type of most of the card's mdevs, or else the first preferred type that it has."""
    kinds = {kind.name: kind for kind in gpu.mdev_types}
    if in_use := _commonest([mdev.type for mdev in gpu.mdevs], preferred):
        return kinds.get(in_use)
    return next((kinds[name] for name in preferred if name in kinds), None)


def _as_vgpu(gpu: Gpu, kind: MdevType, preferred: Sequence[str]) -> list[Offer]:
    """Return one offer per parent, as Nova does, and in total no more than the card can carry."""
    room = available_instances(gpu, kind) or 0
    offers = []
    for parent in gpu.mdev_parents:
        name = _commonest([mdev.type for mdev in parent.mdevs], preferred) or kind.name
        available = parent.mdev_available.get(name, 0)
        if available is None:
            continue  # The card is incomplete, so this parent's provider stays as it is.
        free = min(available, room) if name == kind.name else 0
        room -= free
        if total := free + parent.count_mdevs(name):
            offers.append(Offer(gpu.address, parent.address, VGPU, total, name))
    return offers


def _commonest(names: Sequence[str | None], preferred: Sequence[str]) -> str | None:
    counts = Counter(filter(None, names))

    def rank(name: str) -> tuple[int, int, str]:
        return -counts[name], preferred.index(name) if name in preferred else len(preferred), name

    return min(counts, key=rank, default=None)
