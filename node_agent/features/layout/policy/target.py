"""Turns a shape into exact counts and places, and refuses one that the card cannot carry."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from node_agent.features.layout.model import (
    CannotFit,
    Card,
    Mig,
    MigProfile,
    NotReady,
    Shape,
    vgpus_on,
)
from node_agent.features.layout.policy import mig, vgpu_types
from node_agent.features.layout.policy.vgpu_types import Want
from node_agent.model.gpu import Gpu
from node_agent.model.pci import is_passthrough_driver
from node_agent.model.text import counted
from node_agent.policy import capacity
from node_agent.policy.catalogue import AMD, INTEL, NVIDIA

_NO_SMI = "Install nvidia-smi, or name it in [layout] nvidia_smi."
_MORE_VFS = {
    INTEL: "Check the firmware's SR-IOV setting, and max_vfs of the xe or i915 module.",
    AMD: "Check the firmware's SR-IOV setting, and that the gim driver is loaded.",
}


@dataclass(frozen=True, slots=True)
class Target:
    """What a card on its vendor's driver is to have."""

    vfs: int
    mig_mode: bool | None = None
    """None leaves MIG as it is."""
    instances: list[mig.Placed] | None = None
    """None while the card's profiles are unknown, or MIG is left as it is."""
    wants: list[Want] | None = None
    profile_of: dict[str, str] = field(default_factory=dict)
    """The MIG profile of each wanted type, by its name."""


def is_on_host_driver(gpu: Gpu) -> bool:
    if gpu.id.vendor == NVIDIA:
        return gpu.driver == "nvidia" or bool(gpu.physical.mdev_available)
    return gpu.driver not in (None, "pci-pf-stub") and not is_passthrough_driver(gpu.driver)


def work_out(card: Card, shape: Shape) -> Target:
    vfs = _vfs(card, shape)
    wants = None if shape.vgpus is None else _wants(card, shape)
    backed = [want for want in wants or () if want.mig_profile]
    if wants and backed and len(backed) < len(wants):
        raise CannotFit("One card cannot carry both time-sliced and MIG-backed vGPUs")
    if wants and not backed and shape.mig is not None:
        raise CannotFit(f"{wants[0].name} is time-sliced, so it cannot go with MIG instances")
    if backed and shape.mig_off:
        raise CannotFit(f"{backed[0].name} needs MIG")
    if backed or shape.mig is not None:
        target = _on_mig(card, shape, Target(vfs, mig_mode=True), backed)
    elif wants:
        target = Target(vfs, mig_mode=False, wants=_time_sliced(card, wants, vfs))
    else:
        if shape.mig_off and card.gpu.id.vendor == NVIDIA:
            _mig_state(card)
        target = Target(vfs, False if shape.mig_off else None)
    total = sum(want.count or 0 for want in target.wants or ())
    if vfs and total > vfs and not card.gpu.physical.mdev_available:
        raise CannotFit(f"It has {counted(vfs, 'VF')}, too few for {total} vGPUs")
    return target


def _vfs(card: Card, shape: Shape) -> int:
    gpu = card.gpu
    if shape.vfs is not None:
        if shape.vfs > gpu.total_vfs:
            remedy = _MORE_VFS.get(gpu.id.vendor, "Check the firmware's SR-IOV setting.")
            raise CannotFit(f"It has at most {counted(gpu.total_vfs, 'VF')}", remedy)
        if gpu.id.vendor == NVIDIA and shape.vfs not in (0, gpu.total_vfs, len(gpu.vfs)):
            raise CannotFit(f"NVIDIA's driver enables all {gpu.total_vfs} VFs or none")
        return shape.vfs
    if gpu.vfs or gpu.has_vgpu or gpu.id.vendor != NVIDIA:
        return len(gpu.vfs)
    if shape.vgpus is None:  # VFs that went only for a change of MIG mode come back.
        return card.vfs_before
    sriov = card.driver.modes.sriov if gpu.total_vfs else None
    return gpu.total_vfs if sriov or (sriov is None and gpu.lacks_vfs) else 0


def _wants(card: Card, shape: Shape) -> list[Want]:
    gpu = card.gpu
    kinds = vgpu_types.known(card, ask_driver=True)
    wants = vgpu_types.resolve(shape.vgpus or {}, kinds)
    if is_on_host_driver(gpu) and not (gpu.has_vgpu or gpu.vfs or _vfs(card, shape)):
        raise NotReady("NoVgpuTypes", "It shows no vGPU types", "Load the vGPU manager.")
    listed = {kind.name for kind in gpu.mdev_types}
    for want in wants:
        if want.kind and (not listed or want.kind.id in listed):
            continue
        if gpu.mdev_types or card.driver.kinds:
            raise vgpu_types.no_such_type(want, vgpu_types.shown_by(gpu) or kinds, True)
        if vgpus_on(gpu):
            raise vgpu_types.no_such_type(want, kinds, False)
        # Vendor VFIO lists the types of the present MIG mode and instances alone.
        state = card.driver.mig
        if gpu.vgpu_types and not want.mig_profile and not (state and state.enabled):
            raise vgpu_types.no_such_type(want, kinds, True)
    return wants


def _time_sliced(card: Card, wants: Sequence[Want], vfs: int) -> list[Want]:
    gpu = card.gpu
    kinds = vgpu_types.known(card, ask_driver=True)
    parents = None if gpu.physical.mdev_available else vfs or None
    present = vgpus_on(gpu)
    first = wants[0]
    has_only_first = bool(present) and all(first.covers(vgpu.type) for vgpu in present)
    is_full = has_only_first and not vgpu_types.is_creatable(gpu, first)
    if first.count is None and is_full and not card.driver.modes.mixes:
        wants = [replace(first, count=len(present))]
    # A vendor VFIO card that carries vGPUs lists no larger types, and so hides its memory.
    is_whole = gpu.mdev_types or card.driver.kinds or card.record.knows_all_kinds or not present
    found = vgpu_types.time_sliced_counts(wants, kinds if is_whole else (), parents)
    if len({want.memory_mib for want in found}) > 1 and gpu.id.vendor == NVIDIA:
        _check_can_mix(card)
    return [want if want.count else replace(want, count=_room(gpu, want)) for want in found]


def _check_can_mix(card: Card) -> None:
    """A driver from before heterogeneous mode does not mention it, so silence means no."""
    if not is_on_host_driver(card.gpu):
        return
    if card.driver.mig is None:
        raise CannotFit("vGPUs of different sizes need nvidia-smi", _NO_SMI)
    if not card.driver.modes.can_mix:
        raise CannotFit("It cannot carry vGPUs of different sizes")


def _room(gpu: Gpu, want: Want) -> int | None:
    """Count by the available instances, where a driver states no limit."""
    kind = next((kind for kind in gpu.mdev_types if want.covers(kind.name)), None)
    if kind is None:
        return None
    creatable = capacity.at_most_available(gpu, kind) or 0
    return (gpu.count_mdevs(kind.name) + creatable) or None


def _mig_state(card: Card) -> Mig | None:
    state = card.driver.mig
    if state is None and is_on_host_driver(card.gpu):
        raise CannotFit("MIG needs nvidia-smi", _NO_SMI)
    return state


def _on_mig(card: Card, shape: Shape, target: Target, backed: Sequence[Want]) -> Target:
    gpu = card.gpu
    state = _mig_state(card) if gpu.id.vendor == NVIDIA else Mig(None)
    if state and state.enabled is None:
        raise CannotFit("It has no MIG")
    profiles = (state and state.profiles) or card.record.profiles or mig.usual_profiles(gpu.model)
    if not profiles:
        return replace(target, wants=list(backed) or None)
    profile_of = {want.name: _profile(want, profiles) for want in backed}
    # On a vGPU host, each guest makes its own compute instances.
    given = mig.instances_for(shape.mig or {}, with_compute=not (backed or target.vfs))
    room = Counter(instance.profile for instance in given)
    wants = []
    needed = Counter[str]()
    for want in backed:
        profile = profile_of[want.name]
        per_instance = (want.kind and want.kind.per_instance) or 1
        instances = profile.limit if shape.mig is None else room[profile.name] or 1
        as_many_as_fit = instances * per_instance
        if target.vfs:
            as_many_as_fit = min(as_many_as_fit, target.vfs)
        count = want.count or as_many_as_fit
        wants.append(replace(want, count=count))
        needed[profile.name] += math.ceil(count / per_instance)
    if shape.mig is None:
        given = [mig.Wanted(name) for name in needed.elements()]
    elif lacking := needed - room:
        raise CannotFit(f"The vGPUs need more MIG instances of {', '.join(lacking)}")
    return replace(
        target,
        instances=mig.place(given, profiles, state.instances if state else ()),
        wants=wants or None,
        profile_of={name: profile.name for name, profile in profile_of.items()},
    )


def _profile(want: Want, profiles: Sequence[MigProfile]) -> MigProfile:
    by_name = [profile for profile in profiles if profile.name == want.mig_profile]
    by_id = [profile for profile in profiles if want.kind and profile.id == want.kind.profile_id]
    # The driver's id for a type may be that of the profile without the name's attribute.
    candidates = by_name + by_id if want.has_attribute else by_id + by_name
    if candidates:
        return candidates[0]
    raise CannotFit(f"It has no MIG profile for {want.name}")
