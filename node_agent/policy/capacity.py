"""How many more vGPUs a card can create."""

from collections.abc import Mapping

from node_agent.model.gpu import Gpu, MdevType


def available_instances(gpu: Gpu, kind: MdevType) -> int | None:
    """Return how many more mdevs of a type the card is sure to create, or None if that is unread.

    On MIG, the VFs only say that some matching GPU instance is free. The count is exact if all
    the free instances are of this type's profile, and is otherwise 1.
    """
    most = at_most_available(gpu, kind)
    if not (most and kind.mig_profile):
        return most
    parents = gpu.mdev_parents
    free = {
        k.mig_profile for k in gpu.mdev_types if any(p.mdev_available.get(k.name) for p in parents)
    }
    certain = max(each.mdev_available.get(kind.name) or 0 for each in parents)
    if gpu.gpu_instances and free == {kind.mig_profile}:
        return max(certain, min(most, gpu.gpu_instances - len(gpu.mdevs)))
    return certain


def at_most_available(gpu: Gpu, kind: MdevType) -> int | None:
    """Return an upper limit for `available_instances`, which is exact without MIG.

    Every free VF claims one instance for as long as the card has room for one, so the VFs' sum is
    too much. The card's own limit and its memory decide the rest.
    """
    claims = [parent.mdev_available.get(kind.name) for parent in gpu.mdev_parents]
    counts = [claim for claim in claims if claim is not None]
    if not counts:
        return None
    certain = max(counts)
    room = _room(gpu, kind)
    if kind.mig_profile and gpu.gpu_instances:
        unused = gpu.gpu_instances - len(gpu.mdevs)
        room = unused if room is None else min(room, unused)
    return certain if room is None else max(certain, min(room, sum(counts)))


def why_none(gpu: Gpu, kind: MdevType) -> tuple[str, str]:
    """Return a clause that says why the card can create no mdev of a type, and the remedy."""
    if profile := kind.mig_profile:
        name = f"{profile[0]}g.{profile[1]}gb"
        cause = f"it has no free MIG instance of the profile {name}, and a reboot loses them all"
        return cause, f"Create them, at each boot: nvidia-smi mig -i {gpu.address} -cgi {name}."
    if others := sorted({mdev.type or "?" for mdev in gpu.mdevs} - {kind.name}):
        remedy = "Move their guests, and remove them with mdevctl stop and mdevctl undefine."
        return f"mdevs of {', '.join(others)} take up the card", remedy
    if any(each.mig_profile and at_most_available(gpu, each) for each in gpu.mdev_types):
        remedy = f"Choose a MIG-backed type, or run nvidia-smi -i {gpu.address} -mig 0."
        return "it is in MIG mode", remedy
    remedy = "Check its MIG mode, that nvidia-vgpu-mgr runs, and the kernel log."
    return "its driver gives 0 available instances", remedy


def can_create_all(gpu: Gpu, counts: Mapping[str, int]) -> bool:
    """Whether these mdevs fit on the card together. True also where the driver does not say."""
    wanted = {kind: counts[kind.name] for kind in gpu.mdev_types if counts.get(kind.name)}
    for kind, count in wanted.items():
        if kind.max_instances is not None and count > (at_most_available(gpu, kind) or 0):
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
