"""How many more vGPUs a card can create."""

from collections.abc import Mapping

from node_agent.model.gpu import Gpu, MdevType


def available_instances(gpu: Gpu, kind: MdevType) -> int | None:
    """Return how many more mdevs of a type the card can create, or None if no count is readable.

    Every free VF claims one instance for as long as the card has room for one, so the VFs' sum is
    only an upper bound. The card's own limit and its memory decide the rest.
    """
    claims = [parent.mdev_available.get(kind.name) for parent in gpu.mdev_parents]
    counts = [claim for claim in claims if claim is not None]
    if not counts:
        return None
    certain = max(counts)
    room = _room(gpu, kind)
    return certain if room is None else max(certain, min(room, sum(counts)))


def can_create_all(gpu: Gpu, counts: Mapping[str, int]) -> bool:
    """Whether these mdevs fit on the card together. True also where the driver does not say."""
    wanted = {kind: counts[kind.name] for kind in gpu.mdev_types if counts.get(kind.name)}
    for kind, count in wanted.items():
        if kind.max_instances is not None and count > (available_instances(gpu, kind) or 0):
            return False
    free = _free_memory(gpu) if len(wanted) > 1 else None
    needed = sum(count * (kind.framebuffer_mib or 0) for kind, count in wanted.items())
    return free is None or needed <= free


def _room(gpu: Gpu, kind: MdevType) -> int | None:
    if kind.max_instances is None:
        return None
    free = _free_memory(gpu)
    if not kind.framebuffer_mib or free is None:
        return kind.max_instances - len(gpu.mdevs)
    by_count = kind.max_instances - gpu.count_mdevs(kind.name)
    return min(free // kind.framebuffer_mib, by_count)


def _free_memory(gpu: Gpu) -> int | None:
    sizes = {each.name: each.framebuffer_mib for each in gpu.mdev_types}
    taken = [sizes.get(mdev.type or "") for mdev in gpu.mdevs]
    memory = max((each.framebuffer_mib or 0) * (each.max_instances or 0) for each in gpu.mdev_types)
    return None if None in taken or not memory else memory - sum(filter(None, taken))
