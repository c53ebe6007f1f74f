"""Places MIG instances on a card's memory slices."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from node_agent.features.layout.model import MIG_NAME, CannotFit, GpuInstance, MigProfile
from node_agent.model.text import listed

# A card lists its profiles only in MIG mode. These let a layout be checked before that.
_SEVEN_SLICES = (
    (19, "1g", tuple(range(7)), 1),
    (15, "1g", (0, 2, 4, 6), 2),
    (14, "2g", (0, 2, 4), 2),
    (9, "3g", (0, 4), 4),
    (5, "4g", (0,), 4),
    (0, "7g", (0,), 8),
)
_GIGABYTES = {
    **dict.fromkeys(("A100 40GB", "A800 40GB"), (5, 10, 10, 20, 20, 40)),
    **dict.fromkeys(("A100 80GB", "A800 80GB", "H100 80GB", "H800 80GB"), (10, 20, 20, 40, 40, 80)),
    **dict.fromkeys(("H100 94GB", "H800 94GB"), (12, 24, 24, 47, 47, 94)),
    "H200": (18, 35, 35, 71, 71, 141),
    "B200": (23, 45, 45, 90, 90, 180),
}
_A30 = (
    MigProfile(14, "1g.6gb", (0, 1, 2, 3), 1, 4),
    MigProfile(21, "1g.6gb+me", (0, 1, 2, 3), 1, 1),
    MigProfile(5, "2g.12gb", (0, 2), 2, 2),
    MigProfile(6, "2g.12gb+me", (0, 2), 2, 1),
    MigProfile(0, "4g.24gb", (0,), 4, 1),
)

_Place = tuple[MigProfile, int, GpuInstance | None]
"""A profile, the slice at which it starts, and the instance that is there already."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """One MIG instance that a card should have."""

    profile: str
    compute: tuple[int, ...] | None = None
    """The slices of its compute instances, or None if a guest makes those."""


@dataclass(frozen=True, slots=True)
class Placed:
    """Where a wanted instance goes, and the instance that is there already, if any."""

    wanted: Wanted
    profile: MigProfile
    start: int
    existing: GpuInstance | None


def usual_profiles(model: str) -> tuple[MigProfile, ...]:
    if model not in _GIGABYTES:
        return _A30 if model == "A30" else ()
    found = [
        MigProfile(number, f"{slices}.{gigabytes}gb", starts, size, len(starts))
        for (number, slices, starts, size), gigabytes in zip(
            _SEVEN_SLICES, _GIGABYTES[model], strict=True
        )
    ]
    return (*found, MigProfile(20, f"{found[0].name}+me", found[0].starts, 1, 1))


def slices_of(profile: str) -> int:
    return int(profile.partition("g")[0])


def instances_for(counts: Mapping[str, int], with_compute: bool) -> list[Wanted]:
    """Return the instances for a layout's counts. Names such as 1c.2g.10gb share instances."""
    packed: list[tuple[str, list[int]]] = []
    parts = [
        (found[2], int(found[1] or found[3]))
        for name, count in counts.items()
        if (found := MIG_NAME.fullmatch(name))
        for _ in range(count)
    ]
    for profile, slices in sorted(parts, key=lambda part: -part[1]):
        with_room = (
            taken
            for name, taken in packed
            if name == profile and sum(taken) + slices <= slices_of(profile)
        )
        if (shared := next(with_room, None)) is not None:
            shared.append(slices)
        else:
            packed.append((profile, [slices]))
    return [Wanted(name, tuple(sorted(taken)) if with_compute else None) for name, taken in packed]


def place(
    wanted: Sequence[Wanted], profiles: Sequence[MigProfile], existing: Sequence[GpuInstance]
) -> list[Placed]:
    """Return a placement that keeps as many existing instances as any does."""
    by_name = {profile.name: profile for profile in profiles}
    counts = Counter(instance.profile for instance in wanted)
    for name, count in counts.items():
        if name not in by_name:
            raise CannotFit(f"It has no MIG profile {name}", f"It has {listed(by_name, 16)}.")
        if count > by_name[name].limit:
            raise CannotFit(f"It carries at most {by_name[name].limit} of {name}, not {count}")
    largest_first = sorted(wanted, key=lambda one: (-by_name[one.profile].size, one.profile))
    chosen = [by_name[instance.profile] for instance in largest_first]
    existing_at = {(instance.profile, instance.start): instance for instance in existing}

    def places(starts: tuple[int, ...]) -> list[_Place]:
        pairs = zip(chosen, starts, strict=True)
        return [(profile, at, existing_at.get((profile.name, at))) for profile, at in pairs]

    def number_kept(starts: tuple[int, ...]) -> int:
        return sum(instance is not None for _, _, instance in places(starts))

    best = max(_placements(chosen, (), 0), key=number_kept, default=None)
    # A card has one set of media engines, whichever instance takes them.
    with_engines = sum("+me" in instance.profile for instance in wanted)
    if best is None or with_engines > 1:
        asked = ", ".join(f"{count} x {name}" for name, count in counts.items())
        raise CannotFit(f"The MIG instances {asked} do not fit on it together")
    return _pair(largest_first, places(best))


def _placements(
    profiles: Sequence[MigProfile], starts: tuple[int, ...], taken: int
) -> Iterator[tuple[int, ...]]:
    """Yield the starts of every placement. Instances of one profile come in ascending order."""
    if len(starts) == len(profiles):
        yield starts
        return
    profile = profiles[len(starts)]
    after = starts[-1] if starts and profiles[len(starts) - 1] == profile else -1
    for start in sorted(profile.starts):
        slices = (1 << profile.size) - 1 << start
        if start > after and not taken & slices:
            yield from _placements(profiles, (*starts, start), taken | slices)


def _pair(wanted: Sequence[Wanted], places: Sequence[_Place]) -> list[Placed]:
    """Give each place a wanted instance, first where the compute instances agree already."""
    left = list(wanted)
    paired = {}
    for profile, start, existing in places:
        if existing and (same := Wanted(profile.name, existing.compute)) in left:
            left.remove(same)
            paired[start] = Placed(same, profile, start, existing)
    for profile, start, existing in places:
        if start not in paired:
            instance = next(one for one in left if one.profile == profile.name)
            left.remove(instance)
            paired[start] = Placed(instance, profile, start, existing)
    return [paired[start] for _, start, _ in places]
