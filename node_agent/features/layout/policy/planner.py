"""Plans the fewest steps that give a card its shape. All that is undone comes first."""

import uuid
from collections.abc import Iterator, Sequence

from node_agent.features.layout.model import CannotFit, Card, NotReady, Shape, Vgpu, vgpus_on
from node_agent.features.layout.policy import mig, steps, target, vgpu_types
from node_agent.features.layout.policy.steps import Step
from node_agent.features.layout.policy.vgpu_types import Want
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress, is_vfio_driver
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
    members = (each.driver for each in gpu.group_members if not each.is_bridge)
    return not gpu.vfs and all(map(is_vfio_driver, (gpu.driver, *members)))


def _passthrough(card: Card) -> list[Step]:
    gpu = card.gpu
    if gpu.iommu_group is None:
        raise CannotFit("It has no IOMMU group", "Turn VT-d or AMD-Vi on.")
    found: list[Step] = [*map(steps.RemoveVgpu, vgpus_on(gpu)), *map(steps.Undefine, card.defined)]
    if gpu.vfs:
        _check_vfs_can_change(gpu)
        if gpu.id.vendor == NVIDIA and not target.is_on_host_driver(gpu):
            found.append(_bind_host(card))
        found.append(steps.DisableVfs())
    return found if is_passed_through(gpu) else [*found, steps.BindVfio()]


def _has_its_vgpus(card: Card, shape: Shape) -> bool:
    """Whether sysfs alone shows that nothing is to do, so that no program has to run."""
    gpu, present = card.gpu, vgpus_on(card.gpu)
    if not (shape.vgpus and present) or shape.mig is not None or card.is_half_changed:
        return False
    if shape.vfs not in (None, len(gpu.vfs)) or not set(card.held) <= set(present):
        return False
    wants = vgpu_types.resolve(shape.vgpus, vgpu_types.known(card, ask_driver=False))
    counts = [sum(want.covers(each.type) for each in present) for want in wants]
    running = {each.uuid for each in present}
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


class _Planner:
    """Plans for a card that is to be on its vendor's driver."""

    def __init__(self, card: Card, shape: Shape) -> None:
        self._card, self._gpu, self._shape = card, card.gpu, shape
        self._target = target.work_out(card, shape)
        mode = self._target.mig_mode
        self._mig = card.driver.mig if mode is not None and card.gpu.id.vendor == NVIDIA else None
        self._mode_changes = bool(self._mig and self._mig.enabled not in (None, mode))

    def plan(self) -> list[Step]:
        gpu, aim = self._gpu, self._target
        if not target.is_on_host_driver(gpu):
            return [_bind_host(self._card), steps.CreateLater(str(self._shape))]
        # VFs without vGPU types are what an interrupted sriov-manage leaves.
        dead = (
            gpu.id.vendor == NVIDIA
            and not gpu.has_vgpu
            and bool(aim.wants or self._card.is_half_changed)
        )
        drops_vfs = bool(gpu.vfs) and (self._mode_changes or aim.vfs != len(gpu.vfs) or dead)
        adds_vfs = bool(aim.vfs) and (drops_vfs or not gpu.vfs)
        if drops_vfs or adds_vfs:
            _check_vfs_can_change(gpu)
        from_scratch = drops_vfs or adds_vfs or self._mode_changes
        destroy, create = self._instances(from_scratch)
        kept = [] if from_scratch else self._kept(destroy)
        mixing = self._mixing(kept, from_scratch)
        if mixing:
            kept = []
        elif not (from_scratch or destroy or create) and len(kept) == len(vgpus_on(gpu)):
            kept = self._with_room_for_the_largest(kept)
        setup: list[Step] = [steps.DisableVfs()] if drops_vfs else []
        if self._mig and (self._mode_changes or self._mig.pending not in (None, aim.mig_mode)):
            setup.append(steps.SetMig(bool(aim.mig_mode)))
        if adds_vfs:
            setup.append(steps.EnableVfs(aim.vfs))
        new = list(self._new_vgpus(kept, can_place=not from_scratch))
        return [
            *(steps.RemoveVgpu(each) for each in vgpus_on(gpu) if each not in kept),
            *self._stale_definitions(kept, new),
            *destroy,
            *setup,
            *create,
            *mixing,
            *new,
        ]

    def _instances(self, from_scratch: bool) -> tuple[list[steps.DestroyInstance], list[Step]]:
        """Return the steps that destroy MIG instances, and those that create them."""
        existing, aim = self._mig.instances if self._mig else (), self._target
        if aim.mig_mode is None:
            return [], []
        placed = aim.instances or []
        staying = [] if from_scratch else [each.existing for each in placed]
        create: list[Step] = []
        for each in placed:
            compute, whole = each.wanted.compute, (mig.slices_of(each.profile.name),)
            if each.existing is None or from_scratch:
                create.append(steps.CreateInstance(each.profile, each.start, compute == whole))
            elif compute and each.existing.compute not in (None, compute):
                create.append(steps.SetCompute(each.existing, compute))
        if aim.instances is None and self._shape.mig:
            create.append(steps.CreateLater(str(Shape(mig=self._shape.mig))))
        return [steps.DestroyInstance(each) for each in existing if each not in staying], create

    def _kept(self, destroy: Sequence[steps.DestroyInstance]) -> list[Vgpu]:
        """Return the vGPUs that stay. Those that guests name come first."""
        present, held = vgpus_on(self._gpu), self._card.held
        if self._target.wants is None:
            return [] if destroy else present
        # Nothing tells which instance a vGPU is on, so all of a destroyed profile go.
        going = {each.instance.profile for each in destroy}
        missing = [each for each in held if each not in present]
        needed = {each.function for each in missing} - {self._gpu.address}
        kept: list[Vgpu] = []
        for want in self._target.wants:
            if self._target.profile_of.get(want.name) not in going:
                fitting = [v for v in present if want.covers(v.type) and v.function not in needed]
                room = (want.count or len(fitting)) - sum(want.covers(v.type) for v in missing)
                kept += sorted(fitting, key=lambda each: each not in held)[: max(room, 0)]
        return kept

    def _lacking(self, kept: Sequence[Vgpu]) -> list[Want]:
        return [
            want
            for want in self._target.wants or ()
            if sum(want.covers(each.type) for each in kept) < (want.count or 1)
        ]

    def _mixing(self, kept: Sequence[Vgpu], from_scratch: bool) -> list[Step]:
        """Return the step for heterogeneous mode, which changes only while there is no vGPU."""
        wants = self._target.wants or []
        if self._target.mig_mode or self._gpu.id.vendor != NVIDIA or not self._lacking(kept):
            return []
        is_on = not from_scratch and self._card.driver.modes.mixes  # sriov-manage clears it.
        if len({want.memory_mib for want in wants}) > 1:
            return [] if is_on else [steps.SetMixing(True)]
        # In that mode, a type's limit is rounded down to a power of two.
        limit = (wants[0].kind and wants[0].kind.limit) or 1
        fits = sum(want.count or 0 for want in wants) <= 1 << limit.bit_length() - 1
        return [steps.SetMixing(False)] if is_on and not (kept and fits) else []

    def _with_room_for_the_largest(self, kept: list[Vgpu]) -> list[Vgpu]:
        """Give up the smaller vGPUs if they have split the memory that a larger one needs."""
        lacking = self._lacking(kept)
        if not lacking or self._target.mig_mode or vgpu_types.is_creatable(self._gpu, lacking[0]):
            return kept
        smaller = [w for w in self._target.wants or () if w.memory_mib < lacking[0].memory_mib]
        return [
            each
            for each in kept
            if each in self._card.held or not any(want.covers(each.type) for want in smaller)
        ]

    def _new_vgpus(self, kept: Sequence[Vgpu], can_place: bool) -> Iterator[Step]:
        gpu, card = self._gpu, self._card
        defined = [Vgpu(each.parent, each.type, each.uuid) for each in card.defined]
        reserved = {each.function for each in card.held}
        taken = list(kept)
        for want in self._lacking(kept):
            if not (can_place and want.kind and want.count and gpu.has_vgpu):
                yield steps.CreateLater(str(Shape(vgpus={want.name: want.count})))
                continue
            parents, kind = (
                self._parents(want),
                want.kind.id if gpu.mdev_types else want.kind.number,
            )
            earlier = [e for e in (*card.held, *defined, *card.record.vgpus) if want.covers(e.type)]
            fresh = [Vgpu(None, kind)] * want.count
            for wish in (*earlier, *fresh):
                if sum(want.covers(each.type) for each in taken) >= want.count:
                    break
                # A VF carries one vGPU, and one that a guest names is kept for that guest.
                busy = {each.function for each in taken} | (
                    set() if wish in card.held else reserved
                )
                free = [each for each in parents if each == gpu.address or each not in busy]
                function = wish.function or next(iter(free), None)
                if function in free and not (wish.uuid and any(e.uuid == wish.uuid for e in taken)):
                    name = (
                        (wish.uuid or self._uuid(function, kind, taken)) if gpu.mdev_types else None
                    )
                    taken.append(Vgpu(function, kind, name))
                    yield steps.CreateVgpu(taken[-1], want.kind.short_name)
            if sum(want.covers(each.type) for each in taken) < want.count:
                raise CannotFit(f"Too few of its functions can carry {want.name}")

    def _parents(self, want: Want) -> list[PciAddress]:
        functions = self._gpu.functions
        if self._gpu.mdev_types:
            return [e.address for e in functions if any(map(want.covers, e.mdev_available))]
        return [each.address for each in functions if each.vendor_vfio]

    def _uuid(self, function: PciAddress | None, kind: str, taken: Sequence[Vgpu]) -> str:
        """Return a UUID that is the same after a reboot, even if the state is lost."""
        used = {each.uuid for each in (*taken, *self._card.held)}
        names = (f"{self._card.host_name} {function} {kind} {n}" for n in range(len(used) + 1))
        made = (str(uuid.uuid5(_MDEV_NAMESPACE, name)) for name in names)
        return next(each for each in made if each not in used)

    def _stale_definitions(self, kept: Sequence[Vgpu], new: Sequence[Step]) -> list[Step]:
        """Undefine the mdevs that the card will not have, and that no guest names."""
        wants = self._target.wants
        staying = {each.uuid for each in (*kept, *self._card.held)}
        staying |= {each.vgpu.uuid for each in new if isinstance(each, steps.CreateVgpu)}
        removed = {each.uuid for each in self._gpu.mdevs} - staying
        later = any(isinstance(each, steps.CreateLater) for each in new)
        types = {each.type for each in self._card.defined}
        may_return = {
            t for t in types if later and any(w.covers(t) or not w.kind for w in wants or ())
        }
        return [
            steps.Undefine(each)
            for each in self._card.defined
            if (each.uuid in removed if wants is None else each.uuid not in staying)
            and each.type not in may_return
        ]
