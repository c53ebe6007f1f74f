"""What a drain needs to know of a host: what it has free, and what its guests hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

MDEV, VENDOR_VGPU, VF, WHOLE = "mdev", "vgpu", "vf", "whole"
Strategy = Literal["live", "cold"]


class Kind(NamedTuple):
    """Devices of one kind can stand in for each other."""

    form: str
    card: str
    """The card's vendor:product."""
    type: str = ""


@dataclass(frozen=True, slots=True)
class Need:
    kind: Kind
    model: str
    obstacle: str | None = None
    """What about this device prevents a live migration."""


@dataclass(frozen=True, slots=True)
class Instance:
    """A guest, as far as moving it goes."""

    id: str
    name: str
    running: bool
    vcpus: int = 0
    memory_mib: int = 0
    needs: tuple[Need, ...] = ()
    other_devices: tuple[str, ...] = ()
    """Passed through, and no GPU."""
    unknown_devices: tuple[str, ...] = ()
    """mdevs of which nothing is known, so that nothing can be said to replace them."""


@dataclass(frozen=True, slots=True)
class Slots:
    kind: Kind
    used: int
    free: int
    idle: int = 0
    """Of the free ones, mdevs that exist already, and so take no more of the card."""
    live_migratable: bool = False


class Layout(NamedTuple):
    """mdev types that can be created side by side, and how many in all."""

    types: tuple[str, ...]
    limit: int


@dataclass(frozen=True, slots=True)
class Card:
    """One card. One with `layouts` can take on only one of them."""

    id: str
    model: str
    fenced: bool = False
    held: bool = False
    unhealthy: bool = False
    """It is Unhealthy but not fenced, so it is still schedulable, and no drain should use it."""
    unknown: bool = False
    """Its host cannot tell whether it may be given out."""
    in_plugin: bool = False
    """A device plugin offers it to pods, and so it has no slots for guests."""
    slots: tuple[Slots, ...] = ()
    layouts: tuple[Layout, ...] = ()

    @property
    def takes_guests(self) -> bool:
        return not (self.fenced or self.unhealthy or self.unknown)


class Versions(NamedTuple):
    libvirt: str | None = None
    qemu: str | None = None
    kernel: str | None = None
    nova: str | None = None


@dataclass(frozen=True, slots=True)
class FleetHost:
    name: str
    zone: str | None = None
    backend: str | None = None
    unavailable: str | None = None
    versions: Versions = field(default_factory=Versions)
    free_vcpus: int | None = None
    free_memory_mib: int | None = None
    cards: tuple[Card, ...] | None = None
    """None when the host says nothing of GPUs."""
    guests_known: bool = False


@dataclass(frozen=True, slots=True)
class InstanceMove:
    """Where one guest would go, and how."""

    id: str
    name: str
    running: bool
    strategy: Strategy
    destination: str | None
    reasons: list[str]


@dataclass(frozen=True, slots=True)
class Shortfall:
    resource: str
    needed: int
    available: int
    short: int
    message: str

    @classmethod
    def of(cls, resource: str, needed: int, available: int, message: str) -> Self:
        return cls(resource, needed, available, needed - available, message)


@dataclass(frozen=True, slots=True)
class Drain:
    host: str
    moves: tuple[InstanceMove, ...] = ()
    undecided: bool = False
    """The search reached its limit with neither a plan nor a proof that there is none."""
    shortfalls: tuple[Shortfall, ...] = ()
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many hosts were no destination, by the reason."""
    notes: tuple[str, ...] = ()

    @property
    def evictable(self) -> bool:
        return all(move.destination for move in self.moves)
