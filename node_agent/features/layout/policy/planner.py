"""Plans the fewest steps that give a card its shape. All that is undone comes first."""

import uuid
from collections.abc import Iterable, Sequence

from node_agent.features.layout.model import CannotFit, Card, NotReady, Shape, Vgpu, vgpus_on
from node_agent.features.layout.policy import mig, steps, target, vgpu_types
from node_agent.features.layout.policy.steps import Step
from node_agent.features.layout.policy.vgpu_types import Want
from node_agent.model.gpu import Gpu
from node_agent.model.pci import TURN_IOMMU_ON, PciAddress, is_vfio_driver
from node_agent.policy.catalogue import NVIDIA

_MDEV_NAMESPACE = uuid.UUID("0c1d6f0e-5a53-4b8e-9d0b-7f3e2a6c41d9")


def plan(card: Card, shape: Shape) -> list[Step]:
    """Return the steps, or raise CannotFit or NotReady. A card that has its shape gets none."""
    if shape.passthrough:
        return _passthrough(card)
    if _has_its_vgpus(card, shape):
        return []
    return _Planner(card, shape).plan()


def is_passed_through(gpu: Gpu) -> bool:
    members = (member.driver for member in gpu.group_members if not member.is_bridge)
    return not gpu.vfs and all(map(is_vfio_driver, (gpu.driver, *members)))


def _passthrough(card: Card) -> list[Step]:
    gpu = card.gpu
    if gpu.iommu_group is None:
        raise CannotFit("It has no IOMMU group", TURN_IOMMU_ON)
    found: list[Step] = [*map(steps.RemoveVgpu, vgpus_on(gpu)), *map(steps.Undefine, card.defined)]
    if gpu.vfs:
        _check_vfs_can_change(gpu)
        if gpu.id.vendor == NVIDIA and not target.is_on_host_driver(gpu):
            found.append(_bind_host(card))
    destroy, switch_off = _leaving_mig(card)
    found += destroy
    if gpu.vfs:
        found.append(steps.DisableVfs())
    found += switch_off
    if not is_passed_through(gpu):
        found.append(steps.BindVfio())
    return found


def _leaving_mig(card: Card) -> tuple[list[Step], list[Step]]:
    """Return the steps that destroy its instances, and the one that turns MIG mode off.

    An A100 keeps the mode on VFIO, where its tenant's CUDA would find no device. A card that was
    passed through before is left as it is, since the mode is then its tenant's.
    """
    if card.record.shape == Shape(passthrough=True) and not card.is_half_changed:
        return [], []
    try:
        state = card.driver.mig
    except NotReady:
        # A card that its driver cannot start will do for VFIO, unless it has been in MIG mode.
        if card.record.profiles or (card.record.shape and card.record.shape.mig is not None):
            raise
        state = None
    if not (state and (state.enabled or state.pending)):
        return [], []
    return [*map(steps.DestroyInstance, state.instances)], [steps.SetMig(False)]


def _has_its_vgpus(card: Card, shape: Shape) -> bool:
    """Whether sysfs alone shows that nothing is to do, so that no program has to run."""
    gpu = card.gpu
    present = vgpus_on(gpu)
    if not (shape.vgpus and present) or shape.mig is not None or card.is_half_changed:
        return False
    if shape.vfs not in (None, len(gpu.vfs)) or not set(card.held) <= set(present):
        return False
    wants = vgpu_types.resolve(shape.vgpus, vgpu_types.known(card, ask_driver=False))
    counts = [_count(want, present) for want in wants]
    running = {vgpu.uuid for vgpu in present}
    return (
        sum(counts) == len(present)
        and all(mdev.uuid in running for mdev in card.defined)
        and all(_is_met(gpu, want, count) for want, count in zip(wants, counts, strict=True))
    )


def _is_met(gpu: Gpu, want: Want, count: int) -> bool:
    if want.count or want.mig_profile:
        return count == (want.count or (want.kind and want.kind.limit))
    return not vgpu_types.is_creatable(gpu, want)


def _check_vfs_can_change(gpu: Gpu) -> None:
    if gpu.driver == "gim":
        remedy = "Set its parameter vf_num, and load it again."
        raise CannotFit("AMD's gim driver sets the number of VFs only when it loads", remedy)


def _bind_host(card: Card) -> Step:
    if card.host_driver is None:
        raise NotReady("DriverMissing", "Its vendor's driver is not loaded", "Load it.")
    return steps.BindHost(card.host_driver)


def _count(want: Want, vgpus: Iterable[Vgpu]) -> int:
    return sum(want.covers(vgpu.type) for vgpu in vgpus)


class _Planner:
    """Plans for a card that is to be on its vendor's driver."""

    def __init__(self, card: Card, shape: Shape) -> None:
        self._card = card
        self._gpu = card.gpu
        self._shape = shape
        self._target = target.work_out(card, shape)
        self._wants = self._target.wants or []
        mode = self._target.mig_mode
        self._mig = card.driver.mig if mode is not None and card.gpu.id.vendor == NVIDIA else None
        self._mode_changes = bool(self._mig and self._mig.enabled not in (None, mode))

    def plan(self) -> list[Step]:
        gpu = self._gpu
        if not target.is_on_host_driver(gpu):
            return [_bind_host(self._card), steps.CreateLater(str(self._shape))]
        setup = self._vfs_and_mode()
        changes_vfs = any(isinstance(step, steps.EnableVfs | steps.DisableVfs) for step in setup)
        if changes_vfs:
            _check_vfs_can_change(gpu)
        from_scratch = changes_vfs or self._mode_changes
        destroy, create = self._instances(from_scratch)
        kept = [] if from_scratch else self._kept(destroy)
        mixing = self._mixing(kept, from_scratch)
        if mixing:
            kept = []
        elif not (from_scratch or destroy or create) and len(kept) == len(vgpus_on(gpu)):
            kept = self._with_room_for_the_largest(kept)
        new = self._new_vgpus(kept, can_place=not from_scratch)
        return [
            *(steps.RemoveVgpu(vgpu) for vgpu in vgpus_on(gpu) if vgpu not in kept),
            *self._stale_definitions(kept, new),
            *destroy,
            *setup,
            *create,
            *mixing,
            *new,
        ]

    def _vfs_and_mode(self) -> list[Step]:
        """Return the steps for the VFs, and for MIG mode, which changes only while they are off."""
        gpu = self._gpu
        wanted_vfs = self._target.vfs
        mode = self._target.mig_mode
        # VFs without vGPU types are what an interrupted sriov-manage leaves.
        needs_types = bool(self._wants) or self._card.is_half_changed
        are_useless = gpu.id.vendor == NVIDIA and not gpu.has_vgpu and needs_types
        must_go = self._mode_changes or wanted_vfs != len(gpu.vfs) or are_useless
        setup: list[Step] = []
        if gpu.vfs and must_go:
            setup.append(steps.DisableVfs())
        if self._mig and (self._mode_changes or self._mig.pending not in (None, mode)):
            setup.append(steps.SetMig(bool(mode)))
        if wanted_vfs and must_go:
            setup.append(steps.EnableVfs(wanted_vfs))
        return setup

    def _instances(self, from_scratch: bool) -> tuple[list[steps.DestroyInstance], list[Step]]:
        """Return the steps that destroy MIG instances, and those that create them."""
        if self._target.mig_mode is None:
            return [], []
        places = self._target.instances or []
        create: list[Step] = []
        for place in places:
            compute = place.wanted.compute
            if place.existing is None or from_scratch:
                is_whole = compute == (mig.slices_of(place.profile.name),)
                create.append(steps.CreateInstance(place.profile, place.start, is_whole))
            elif compute and place.existing.compute not in (None, compute):
                create.append(steps.SetCompute(place.existing, compute))
        if self._target.instances is None and self._shape.mig:
            create.append(steps.CreateLater(str(Shape(mig=self._shape.mig))))
        existing = self._mig.instances if self._mig else ()
        staying = [] if from_scratch else [place.existing for place in places]
        going = (instance for instance in existing if instance not in staying)
        return [*map(steps.DestroyInstance, going)], create

    def _kept(self, destroy: Sequence[steps.DestroyInstance]) -> list[Vgpu]:
        """Return the vGPUs that stay. Those that guests name come first."""
        present = vgpus_on(self._gpu)
        held = self._card.held
        if self._target.wants is None:
            return [] if destroy else present
        # Nothing tells which instance a vGPU is on, so all of a destroyed profile go.
        going = {step.instance.profile for step in destroy}
        missing = [vgpu for vgpu in held if vgpu not in present]
        needed_vfs = {vgpu.function for vgpu in missing} - {self._gpu.address}
        candidates = [vgpu for vgpu in present if vgpu.function not in needed_vfs]
        candidates.sort(key=lambda vgpu: vgpu not in held)
        kept: list[Vgpu] = []
        for want in self._wants:
            if self._target.profile_of.get(want.name) not in going:
                fitting = [vgpu for vgpu in candidates if want.covers(vgpu.type)]
                room = (want.count or len(fitting)) - _count(want, missing)
                kept += fitting[: max(room, 0)]
        return kept

    def _lacking(self, kept: Sequence[Vgpu]) -> list[Want]:
        return [want for want in self._wants if _count(want, kept) < (want.count or 1)]

    def _mixing(self, kept: Sequence[Vgpu], from_scratch: bool) -> list[Step]:
        """Return the step for heterogeneous mode, which changes only while there is no vGPU."""
        wants = self._wants
        if self._target.mig_mode or self._gpu.id.vendor != NVIDIA or not self._lacking(kept):
            return []
        is_on = not from_scratch and self._card.driver.modes.mixes  # sriov-manage clears it.
        if len({want.memory_mib for want in wants}) > 1:
            return [] if is_on else [steps.SetMixing(True)]
        # In that mode, a type's limit is rounded down to a power of two.
        limit = (wants[0].kind and wants[0].kind.limit) or 1
        rounded_limit = 2 ** (limit.bit_length() - 1)
        fits = sum(want.count or 0 for want in wants) <= rounded_limit
        return [steps.SetMixing(False)] if is_on and not (kept and fits) else []

    def _with_room_for_the_largest(self, kept: list[Vgpu]) -> list[Vgpu]:
        """Give up the smaller vGPUs if they have split the memory that a larger one needs."""
        lacking = self._lacking(kept)
        if not lacking or self._target.mig_mode or vgpu_types.is_creatable(self._gpu, lacking[0]):
            return kept
        smaller = [want for want in self._wants if want.memory_mib < lacking[0].memory_mib]
        return [
            vgpu
            for vgpu in kept
            if vgpu in self._card.held or not any(want.covers(vgpu.type) for want in smaller)
        ]

    def _new_vgpus(self, kept: Sequence[Vgpu], can_place: bool) -> list[Step]:
        taken = list(kept)
        new: list[Step] = []
        for want in self._lacking(kept):
            if not (can_place and want.kind and want.count and self._gpu.has_vgpu):
                new.append(steps.CreateLater(str(Shape(vgpus={want.name: want.count}))))
                continue
            kind = want.kind.id if self._gpu.mdev_types else want.kind.number
            anywhere = [Vgpu(None, kind)] * want.count
            for wish in (*self._earlier(want), *anywhere):
                if _count(want, taken) < want.count and (
                    vgpu := self._place(wish, want, kind, taken)
                ):
                    taken.append(vgpu)
                    new.append(steps.CreateVgpu(vgpu, want.kind.short_name))
            if _count(want, taken) < want.count:
                raise CannotFit(f"Too few of its functions can carry {want.name}")
        return new

    def _earlier(self, want: Want) -> list[Vgpu]:
        """Return the vGPUs of this type that should come back, those of guests first."""
        card = self._card
        defined = (Vgpu(mdev.parent, mdev.type, mdev.uuid) for mdev in card.defined)
        return [
            vgpu for vgpu in (*card.held, *defined, *card.record.vgpus) if want.covers(vgpu.type)
        ]

    def _place(self, wish: Vgpu, want: Want, kind: str, taken: Sequence[Vgpu]) -> Vgpu | None:
        """Return the vGPU with its function and its UUID, or None if it cannot be where it was."""
        if wish.uuid and any(vgpu.uuid == wish.uuid for vgpu in taken):
            return None
        # A VF carries one vGPU, and one that a guest names is kept for that guest.
        busy = {vgpu.function for vgpu in taken}
        if wish not in self._card.held:
            busy |= {vgpu.function for vgpu in self._card.held}
        busy.discard(self._gpu.address)
        free = [parent for parent in self._parents(want) if parent not in busy]
        function = wish.function or next(iter(free), None)
        if function not in free:
            return None
        if not self._gpu.mdev_types:
            return Vgpu(function, kind)
        return Vgpu(function, kind, wish.uuid or self._uuid(function, kind, taken))

    def _parents(self, want: Want) -> list[PciAddress]:
        functions = self._gpu.functions
        if self._gpu.mdev_types:
            return [f.address for f in functions if any(map(want.covers, f.mdev_available))]
        return [function.address for function in functions if function.vendor_vfio]

    def _uuid(self, function: PciAddress | None, kind: str, taken: Sequence[Vgpu]) -> str:
        """Return a UUID that is the same after a reboot, even if the state is lost."""
        used = {vgpu.uuid for vgpu in (*taken, *self._card.held)}
        names = (f"{self._card.host_name} {function} {kind} {n}" for n in range(len(used) + 1))
        candidates = (str(uuid.uuid5(_MDEV_NAMESPACE, name)) for name in names)
        return next(candidate for candidate in candidates if candidate not in used)

    def _stale_definitions(self, kept: Sequence[Vgpu], new: Sequence[Step]) -> list[Step]:
        """Undefine the mdevs that the card will not have, and that no guest names."""
        staying = {vgpu.uuid for vgpu in (*kept, *self._card.held)}
        staying |= {step.vgpu.uuid for step in new if isinstance(step, steps.CreateVgpu)}
        stale = [mdev for mdev in self._card.defined if mdev.uuid not in staying]
        if self._target.wants is None:  # Nova makes the mdevs, so only those that are removed go.
            running = {mdev.uuid for mdev in self._gpu.mdevs}
            stale = [mdev for mdev in stale if mdev.uuid in running]
        if any(isinstance(step, steps.CreateLater) for step in new):
            stale = [mdev for mdev in stale if not self._may_return(mdev.type)]
        return [*map(steps.Undefine, stale)]

    def _may_return(self, kind: str | None) -> bool:
        return any(want.covers(kind) or not want.kind for want in self._wants)
