"""Remembers each GPU, so that it is not lost while sysfs briefly shows less of it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.host import Hardware
from node_agent.model.pci import PciAddress, PciId, is_passthrough_driver
from node_agent.model.snapshot import SeenGpu
from node_agent.policy import memo, traits


def remember(
    earlier: Iterable[SeenGpu],
    hardware: Hardware,
    *,
    listed: Collection[PciAddress] = (),
    held_mdevs: Collection[str] | None = None,
    model_traits: Mapping[PciId, str],
    vgpu_grace: float,
    now: float,
) -> tuple[SeenGpu, ...]:
    """Return the GPUs to remember after this scan.

    They are those that were found, and the earlier ones that cannot be identified or that have
    vanished but are still `listed`.
    """
    before = {seen.address: seen for seen in earlier}
    addresses = frozenset(gpu.address for gpu in hardware.gpus)
    kept = hardware.unidentified.union(listed) - addresses
    result = [seen for address, seen in before.items() if address in kept]
    configured = tuple(model_traits.items())
    held = None if held_mdevs is None else frozenset(held_mdevs)
    for gpu in hardware.gpus:
        last = before.get(gpu.address)
        if last and last.id != gpu.id:
            last = None
        seen = _as_seen(gpu, last, addresses, configured, held)
        if last and last.vgpu and not seen.vgpu and not is_passthrough_driver(gpu.driver):
            since = now if last.vgpu_missing_since is None else last.vgpu_missing_since
            if now - since < vgpu_grace:
                seen = replace(seen, vgpu=True, vgpu_missing_since=since)
        result.append(seen)
    return tuple(sorted(result, key=lambda seen: seen.address))


@memo.per_card
def _as_seen(
    gpu: Gpu,
    last: SeenGpu | None,
    all_gpus: frozenset[PciAddress],
    model_traits: tuple[tuple[PciId, str], ...],
    held_mdevs: frozenset[str] | None,
) -> SeenGpu:
    seen = SeenGpu(
        gpu.address,
        gpu.id,
        traits.gpu_traits(gpu, dict(model_traits)),
        passthrough=bool(gpu.iommu_group) and not traits.passthrough_blockers(gpu, all_gpus),
        vgpu=gpu.has_vgpu,
        vfs=frozenset(vf.address for vf in gpu.vfs),
    )
    if last:
        seen = _carry_over(last, seen, gpu)
    return memo.unless_equal(replace(seen, mdevs=_held(gpu, seen.mdevs, held_mdevs)), last)


def _held(gpu: Gpu, earlier: tuple[Mdev, ...], held: Collection[str] | None) -> tuple[Mdev, ...]:
    if held is None:
        return earlier
    known = {mdev.uuid: Mdev(mdev.uuid, mdev.type, mdev.parent) for mdev in (*earlier, *gpu.mdevs)}
    return tuple(known[uuid] for uuid in sorted(known) if uuid in held)


def _carry_over(last: SeenGpu, seen: SeenGpu, gpu: Gpu) -> SeenGpu:
    # A VF that is switched off keeps its address, and often its provider.
    seen = replace(seen, vfs=seen.vfs | last.vfs, mdevs=last.mdevs)
    if not gpu.complete:
        seen = replace(seen, passthrough=seen.passthrough or last.passthrough)
        if gpu.subsystem is None:  # The subsystem id tells some models apart.
            seen = replace(seen, traits=last.traits)
    return seen
