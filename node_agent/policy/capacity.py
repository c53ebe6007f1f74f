"""How many more vGPUs a card can create."""

from node_agent.model.gpu import Gpu, MdevType


def available_instances(gpu: Gpu, kind: MdevType) -> int | None:
    """None when no parent's count could be read.

    Every free VF claims one instance for as long as the card has room for one, so the VFs'
    sum is only an upper bound. The card's own limit and its memory decide the rest.
    """
    claims = [parent.mdev_available.get(kind.name) for parent in gpu.mdev_parents]
    counts = [claim for claim in claims if claim is not None]
    if not counts:
        return None
    certain = max(counts)
    room = _room(gpu, kind)
    return certain if room is None else max(certain, min(room, sum(counts)))


def _room(gpu: Gpu, kind: MdevType) -> int | None:
    if kind.max_instances is None:
        return None
    mdevs = gpu.mdevs
    sizes = {each.name: each.framebuffer_mib for each in gpu.mdev_types}
    taken = [sizes.get(mdev.type or "") for mdev in mdevs]
    if not kind.framebuffer_mib or None in taken:
        return kind.max_instances - len(mdevs)
    memory = max((each.framebuffer_mib or 0) * (each.max_instances or 0) for each in gpu.mdev_types)
    by_memory = (memory - sum(filter(None, taken))) // kind.framebuffer_mib
    by_count = kind.max_instances - sum(mdev.type == kind.name for mdev in mdevs)
    return min(by_memory, by_count)
