"""What a drain needs to know of a host: what it has free, and what its guests hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

MDEV, VENDOR_VGPU, VF, WHOLE = "mdev", "vgpu", "vf", "whole"
Strategy = Literal["live", "cold"]


class Kind(NamedTuple):
    """A class of interchangeable devices."""

    form: str
    card: str
    """The card's vendor:product id."""
    type: str = ""


@dataclass(frozen=True, slots=True)
class Need:
    """One device that a guest holds, and so needs on its destination."""

    kind: Kind
    model: str
    obstacle: str | None = None
    """Why this device prevents a live migration, if it does."""


@dataclass(frozen=True, slots=True)
class Instance:
    """A guest, with what matters for moving it."""

    id: str
    name: str
    running: bool
    vcpus: int = 0
    memory_mib: int = 0
    needs: tuple[Need, ...] = ()
    other_devices: tuple[str, ...] = ()
    """The passed-through devices that are not GPUs."""
    unknown_devices: tuple[str, ...] = ()
    """The mdevs of an unknown type, for which no destination can be found."""


@dataclass(frozen=True, slots=True)
class Slots:
    """How many devices of one kind a card has in use and free."""

    kind: Kind
    used: int
    free: int
    idle: int = 0
    """How many of the free ones are existing mdevs, which take no more of the card."""
    live_migratable: bool = False


class Layout(NamedTuple):
    """A set of mdev types that a card can carry together, and how many mdevs in all."""

    types: tuple[str, ...]
    limit: int


@dataclass(frozen=True, slots=True)
class Card:
    """One GPU of a host. If it has `layouts`, it can take on only one of them."""

    id: str
    model: str
    fenced: bool = False
    held: bool = False
    unhealthy: bool = False
    """Whether it is unfit and still schedulable. No drain should use it."""
    unknown: bool = False
    """Whether its host cannot tell if it may be given out."""
    in_plugin: bool = False
    """Whether a device plugin offers it to pods, so that it has no slots for guests."""
    slots: tuple[Slots, ...] = ()
    layouts: tuple[Layout, ...] = ()

    @property
    def takes_guests(self) -> bool:
        return not (self.fenced or self.unhealthy or self.unknown)


class Versions(NamedTuple):
    """The versions on a host that decide whether a live migration can work."""

    libvirt: str | None = None
    qemu: str | None = None
    kernel: str | None = None
    nova: str | None = None


@dataclass(frozen=True, slots=True)
class FleetHost:
    """A host of the fleet, as the source or a destination of a drain."""

    name: str
    zone: str | None = None
    backend: str | None = None
    unavailable: str | None = None
    versions: Versions = field(default_factory=Versions)
    free_vcpus: int | None = None
    free_memory_mib: int | None = None
    cards: tuple[Card, ...] | None = None
    """Its GPUs, or None if the host publishes nothing about them."""
    guests_known: bool = False
    layout_drift: tuple[str, str] | None = None
    """The reason and the message of GPULayoutApplied, while that is not true."""


@dataclass(frozen=True, slots=True)
class InstanceMove:
    """The planned move of one guest: its destination, live or cold, and why."""

    id: str
    name: str
    running: bool
    strategy: Strategy
    destination: str | None
    reasons: list[str]


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A resource of which the other hosts have too little for a drain."""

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
    """The plan for moving every guest off a host."""

    host: str
    moves: tuple[InstanceMove, ...] = ()
    undecided: bool = False
    """Whether the search reached its limit with neither a plan nor a proof that there is none."""
    shortfalls: tuple[Shortfall, ...] = ()
    left_out: Mapping[str, int] = field(default_factory=dict)
    """How many hosts were ruled out as destinations, by reason."""
    notes: tuple[str, ...] = ()

    @property
    def evictable(self) -> bool:
        return all(move.destination for move in self.moves)
