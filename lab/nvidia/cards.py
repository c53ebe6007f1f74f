"""The models that the stand-in knows, and the state of one card."""

from dataclasses import dataclass, field

from lab import hosts
from lab.sysfs import Profile


@dataclass(frozen=True)
class MigProfile:
    id: int
    name: str
    starts: tuple[int, ...]
    size: int
    total: int

    @property
    def slices(self) -> int:
        return int(self.name[0])

    def compute_name(self, slices: int) -> str:
        return self.name if slices == self.slices else f"{slices}c.{self.name}"


@dataclass(frozen=True)
class Model:
    ids: str
    types: tuple[Profile, ...]
    vfs: int
    on_vfs: bool = True
    vendor_vfio: bool = False
    can_mix: bool = False
    profiles: tuple[MigProfile, ...] = ()
    needs_reset: bool = False
    subsystem: str | None = None

    def profile_of(self, kind: Profile) -> MigProfile | None:
        parts = kind.name.split("-")
        name = f"{parts[1]}g.{parts[-1][:-1]}gb"
        return next((p for p in self.profiles if len(parts) == 3 and p.name == name), None)


def _profiles(small: int) -> tuple[MigProfile, ...]:
    return (
        MigProfile(19, f"1g.{small}gb", (0, 1, 2, 3, 4, 5, 6), 1, 7),
        MigProfile(20, f"1g.{small}gb+me", (0, 1, 2, 3, 4, 5, 6), 1, 1),
        MigProfile(15, f"1g.{2 * small}gb", (0, 2, 4, 6), 2, 4),
        MigProfile(14, f"2g.{2 * small}gb", (0, 2, 4), 2, 3),
        MigProfile(9, f"3g.{4 * small}gb", (0, 4), 4, 2),
        MigProfile(5, f"4g.{4 * small}gb", (0,), 4, 1),
        MigProfile(0, f"7g.{8 * small}gb", (0,), 8, 1),
    )


_L40S = tuple(
    Profile(str(number), f"NVIDIA L40S-{size}Q", size << 10, min(32, 48 // size))
    for number, size in ((1147, 1), (1150, 4), (1153, 12), (1155, 24), (1156, 48))
)
_A100 = (*hosts.A100_MIG_PROFILES, Profile("nvidia-471", "GRID A100-10C", 10240, 4))
_H100 = (
    Profile("906", "NVIDIA H100-1-10C", 10240, 7),
    Profile("908", "NVIDIA H100-3-40C", 40960, 2),
    Profile("913", "NVIDIA H100-80C", 81920, 1),
)
_P40 = (
    Profile("nvidia-50", "GRID P40-6Q", 6144, 4),
    Profile("nvidia-52", "GRID P40-12Q", 12288, 2),
)
_A16 = (Profile("nvidia-712", "NVIDIA A16-8Q", 8192, 2),)
MODELS = {
    "P40": Model("10de:1b38", _P40, 0, on_vfs=False),
    "A16": Model("10de:25b6", _A16, 16, subsystem="0x14a9"),
    "T4": Model("10de:1eb8", hosts.T4_PROFILES, 16, on_vfs=False),
    "A2": Model("10de:25b6", hosts.A2_PROFILES, 16),
    "L40S": Model("10de:26b9", _L40S, 32, vendor_vfio=True, can_mix=True),
    "A100": Model("10de:20f1", _A100, 16, profiles=_profiles(5), needs_reset=True),
    "H100": Model("10de:2331", _H100, 32, vendor_vfio=True, profiles=_profiles(10)),
}


@dataclass
class Instance:
    profile: MigProfile
    start: int
    compute: dict[int, int] = field(default_factory=dict)
    """The slices of each compute instance, by its id."""
    process: int | None = None
    """The id of a process that runs on it."""

    @property
    def spare_slices(self) -> int:
        return self.profile.slices - sum(self.compute.values())


@dataclass
class Card:
    address: str
    model: Model
    mig: bool = False
    pending: bool = False
    mixes: bool = False
    instances: dict[int, Instance] = field(default_factory=dict)
    vfs: list[str] = field(default_factory=list)
    vgpus: dict[str, Profile] = field(default_factory=dict)
    """By the mdev's UUID, or by the VF's address."""

    def room_for(self, kind: Profile) -> int:
        profile, made = self.model.profile_of(kind), list(self.vgpus.values())
        if bool(profile) != self.mig:
            return 0
        if profile:
            return sum(e.profile == profile for e in self.instances.values()) - made.count(kind)
        if not self.mixes and any(each.framebuffer_mib != kind.framebuffer_mib for each in made):
            return 0
        memory = max(each.framebuffer_mib * each.max_instances for each in self.model.types)
        free = memory - sum(each.framebuffer_mib for each in made)
        return min(free // kind.framebuffer_mib, kind.max_instances - made.count(kind))

    def free_starts(self, profile: MigProfile) -> list[int]:
        taken = {e.start + n for e in self.instances.values() for n in range(e.profile.size)}
        if sum(each.profile == profile for each in self.instances.values()) >= profile.total:
            return []
        return [at for at in profile.starts if taken.isdisjoint(range(at, at + profile.size))]
