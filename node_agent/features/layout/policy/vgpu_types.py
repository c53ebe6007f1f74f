"""Finds the vGPU types that a layout names, and checks that they fit on the card together."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.features.layout.model import CannotFit, Card, VgpuKind
from node_agent.model.gpu import Gpu, MdevType
from node_agent.model.text import listed, one_line

_SIZE = re.compile(r"(?:-([0-9]+))?-([0-9]+)[ABCQ](ME|NOME|MEALL|GFX)?$", re.IGNORECASE)
_ATTRIBUTES = {"": "", "ME": "+me", "NOME": "-me", "MEALL": "+me.all", "GFX": "+gfx"}


@dataclass(frozen=True, slots=True)
class Want:
    """One type of a layout's entry. `kind` is None while the card does not show the type."""

    name: str
    count: int | None
    kind: VgpuKind | None

    @property
    def _size(self) -> re.Match[str] | None:
        return _SIZE.search(self.name) or _SIZE.search(self.kind.label if self.kind else "")

    @property
    def memory_mib(self) -> int:
        stated = self.kind.memory_mib if self.kind else None
        return stated or (int(self._size[2]) << 10 if self._size else 0)

    @property
    def mig_profile(self) -> str | None:
        """The profile that the name stands for, if the type is MIG-backed."""
        found = self._size
        if not (found and found[1]):
            return None
        return f"{found[1]}g.{found[2]}gb{_ATTRIBUTES[(found[3] or '').upper()]}"

    @property
    def has_attribute(self) -> bool:
        return bool(self._size and self._size[3])

    def covers(self, type_id: str | None) -> bool:
        number = (type_id or "").removeprefix("nvidia-")
        return number == (self.kind.number if self.kind else self.name.removeprefix("nvidia-"))


def shown_by(gpu: Gpu) -> list[VgpuKind]:
    """Return the types in sysfs. Vendor VFIO lists only those that can be created now."""
    carried = {function.vendor_vfio.current for function in gpu.functions if function.vendor_vfio}
    return merge(
        (VgpuKind(str(number), str(number)) for number in carried if number),
        (VgpuKind(str(kind.number), kind.description) for kind in gpu.vgpu_types),
        map(_of_mdev_type, gpu.mdev_types),
    )


def _of_mdev_type(kind: MdevType) -> VgpuKind:
    label = kind.description or kind.name
    return VgpuKind(kind.name, label, kind.max_instances, kind.framebuffer_mib)


def merge(*sources: Iterable[VgpuKind]) -> list[VgpuKind]:
    """Join lists of types. What a later one states wins."""
    found: dict[str, VgpuKind] = {}
    for kind in itertools.chain(*sources):
        old = found.get(kind.number, kind)
        found[kind.number] = VgpuKind(
            max(kind.id, old.id, key=len),
            old.label if kind.label == kind.id else kind.label,
            kind.limit or old.limit,
            kind.memory_mib or old.memory_mib,
            old.profile_id if kind.profile_id is None else kind.profile_id,
            kind.per_instance or old.per_instance,
        )
    return sorted(found.values(), key=lambda kind: (len(kind.number), kind.number))


def known(card: Card, ask_driver: bool) -> list[VgpuKind]:
    """Return the card's types, from memory, sysfs and, on request, its driver."""
    if card.gpu.mdev_types and not ask_driver:
        return shown_by(card.gpu)
    return merge(card.record.kinds, card.driver.kinds if ask_driver else (), shown_by(card.gpu))


def resolve(counts: Mapping[str, int | None], kinds: Sequence[VgpuKind]) -> list[Want]:
    """Return the wanted types, the largest first, which is the order in which they fit best."""
    wants: dict[str, Want] = {}
    for name, count in counts.items():
        want = Want(name, count, _find(name, kinds))
        key = want.kind.number if want.kind else name
        if earlier := wants.get(key):
            want = replace(want, count=(earlier.count or 0) + (count or 0))
        wants[key] = want
    return sorted(wants.values(), key=lambda want: (-want.memory_mib, want.name))


def _find(name: str, kinds: Sequence[VgpuKind]) -> VgpuKind | None:
    # The driver's name for a MIG-backed type may lack the suffix that tells its profile.
    size = _SIZE.search(name)
    without_suffix = name[: size.start(3)] if size and size[1] and size[3] else name
    for wanted in (name, without_suffix):
        found = [
            kind
            for kind in kinds
            if wanted.lower() in (kind.id.lower(), kind.label.lower(), kind.short_name.lower())
            or wanted.removeprefix("nvidia-") == kind.number
        ]
        if len(found) > 1:
            cause = f"{one_line(name)} names several of its types"
            raise CannotFit(cause, f"Give one of {listed(kind.id for kind in found)}.")
        if found:
            return found[0]
    return None


def is_creatable(gpu: Gpu, want: Want) -> bool:
    creatable = [str(kind.number) for kind in gpu.vgpu_types]
    for parent in gpu.mdev_parents:
        creatable += (name for name, room in parent.mdev_available.items() if room)
    return any(map(want.covers, creatable))


def no_such_type(want: Want, kinds: Sequence[VgpuKind], is_whole_list: bool) -> CannotFit:
    names = listed((kind.short_name for kind in kinds), 40)
    if is_whole_list:
        return CannotFit(f"It has no vGPU type {one_line(want.name)}", f"It has {names}.")
    return CannotFit(
        f"It does not list {one_line(want.name)} now, and nvidia-smi does not say if it has it",
        "Check the name, and that `nvidia-smi vgpu -s -v` works.",
    )


def card_memory(kinds: Sequence[VgpuKind]) -> int | None:
    """Return the memory that time-sliced vGPUs share. The largest type takes all of it."""
    wants = [Want(kind.label, kind.limit or 1, kind) for kind in kinds]
    sizes = (want.memory_mib * (want.count or 1) for want in wants if not want.mig_profile)
    return max(sizes, default=0) or None


def time_sliced_counts(
    wants: Sequence[Want], kinds: Sequence[VgpuKind], parents: int | None
) -> list[Want]:
    """Work out "as many as fit", and refuse what cannot. Each of `parents` carries one vGPU."""
    memory = card_memory(kinds)
    counted = []
    for want in wants:
        by_memory = memory // want.memory_mib if memory and want.memory_mib else None
        limits = filter(None, (want.kind.limit if want.kind else None, by_memory, parents))
        limit = min(limits, default=None)
        if want.count and limit and want.count > limit:
            raise CannotFit(f"It carries at most {limit} of {want.name}, not {want.count}")
        counted.append(replace(want, count=want.count or limit) if want.kind else want)
    needed = sum((want.count or 0) * want.memory_mib for want in counted)
    if memory and needed > memory:
        raise CannotFit(f"These vGPUs need {needed >> 10} GB, and it has {memory >> 10} GB")
    return counted
