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
    addresses = {gpu.address for gpu in hardware.gpus}
    kept = hardware.unidentified.union(listed) - addresses
    result = [seen for address, seen in before.items() if address in kept]
    for gpu in hardware.gpus:
        seen = SeenGpu(
            gpu.address,
            gpu.id,
            traits.gpu_traits(gpu, model_traits),
            passthrough=bool(gpu.iommu_group) and not traits.passthrough_blockers(gpu, addresses),
            vgpu=gpu.has_vgpu,
            vfs=_vf_addresses(gpu),
        )
        last = before.get(gpu.address)
        if last and last.id == gpu.id:
            seen = _carry_over(last, seen, gpu, vgpu_grace, now)
        result.append(replace(seen, mdevs=_held(gpu, seen.mdevs, held_mdevs)))
    return tuple(sorted(result, key=lambda seen: seen.address))


@memo.per_card
def _vf_addresses(gpu: Gpu) -> frozenset[PciAddress]:
    return frozenset(vf.address for vf in gpu.vfs)


def _held(gpu: Gpu, earlier: tuple[Mdev, ...], held: Collection[str] | None) -> tuple[Mdev, ...]:
    if held is None:
        return earlier
    known = {mdev.uuid: Mdev(mdev.uuid, mdev.type, mdev.parent) for mdev in (*earlier, *gpu.mdevs)}
    return tuple(known[uuid] for uuid in sorted(known) if uuid in held)


def _carry_over(last: SeenGpu, seen: SeenGpu, gpu: Gpu, grace: float, now: float) -> SeenGpu:
    # A VF that is switched off keeps its address, and often its provider.
    seen = replace(seen, vfs=seen.vfs | last.vfs, mdevs=last.mdevs)
    if not gpu.complete:
        seen = replace(seen, passthrough=seen.passthrough or last.passthrough)
        if gpu.subsystem is None:  # The subsystem id tells some models apart.
            seen = replace(seen, traits=last.traits)
    if last.vgpu and not seen.vgpu and not is_passthrough_driver(gpu.driver):
        since = now if last.vgpu_missing_since is None else last.vgpu_missing_since
        if now - since < grace:
            seen = replace(seen, vgpu=True, vgpu_missing_since=since)
    return seen
