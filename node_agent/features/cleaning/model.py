"""How a card can be reset, what is read from it, and what is remembered about it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.binding import Binding
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.task import Impact, Purpose, Reach

CLEANING = Purpose("cleaning", "reset", "It is being cleaned", Impact.RESET, Reach.DRIVER)
REPAIR = Purpose("reset", "reset", "It is being reset", Impact.RESET, Reach.DRIVER)

MIG_MODE = "MIG mode"


class Level(enum.IntEnum):
    """How much a reset takes along."""

    FUNCTION = 1
    BUS = 2
    REMOVAL = 3


@dataclass(frozen=True, slots=True)
class Method:
    """One way to reset a card. All but the two below are named as in the kernel's reset_method."""

    name: str
    level: Level

    def __str__(self) -> str:
        return self.name


KERNELS_CHOICE = Method("the kernel's default method", Level.FUNCTION)
BY_BRIDGE = Method("its bridge's bus reset", Level.BUS)
REMOVE_AND_RESCAN = Method("remove and rescan", Level.REMOVAL)


@dataclass(frozen=True, slots=True)
class Wiring:
    """What the kernel offers to reset a card, and what else a reset could reach."""

    address: PciAddress
    id: PciId
    is_present: bool = True
    has_reset: bool = False
    listed: tuple[str, ...] | None = None
    """The names in reset_method. A kernel before 5.15 does not have that file."""
    is_vga: bool = False
    can_remove: bool = False
    bridge: PciAddress | None = None
    """The bridge above it, if that has reset_subordinate."""
    siblings: tuple[PciAddress, ...] = ()
    """The card's other functions, such as its audio. VFs are not among them."""
    neighbours: tuple[PciAddress, ...] = ()
    """The other devices on its bus that have a driver, or are GPUs."""
    has_vendor_reset: bool = False

    @property
    def functions(self) -> tuple[PciAddress, ...]:
        return (self.address, *self.siblings)


@dataclass(frozen=True, slots=True)
class Unread:
    """Stands in for a value that could not be read."""

    why: str
    is_forbidden: bool = False
    """Whether the kernel's lockdown is the cause, so that it says nothing about the card."""


@dataclass(frozen=True, slots=True)
class Register:
    """A word in BAR0, and the value to wait for."""

    offset: int
    wanted: int = 0
    seconds: float = 0


@dataclass(frozen=True, slots=True)
class Reading:
    """A card just before or after a reset."""

    header: bytes | Unread
    """The first 64 bytes of its config space."""
    link_width: int | None = None
    errors: Mapping[tuple[str, str], int] = field(default_factory=dict)
    rom: str | Unread = Unread("It was not read")
    """The SHA-256 of its ROM."""
    registers: Mapping[int, int] | Unread = Unread("It was not read")


@dataclass(frozen=True, slots=True)
class Setup:
    """The drivers and the reset methods that a card had before a reset."""

    bindings: Mapping[PciAddress, Binding]
    reset_methods: tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Attempt:
    """One repair by the service."""

    time: float
    boot: str | None
    faults: tuple[str, ...]
    passed: bool | None = None
    """None if it was cut short. False also where the service gave up without trying."""


@dataclass(frozen=True, slots=True)
class Baseline:
    """What a card was like before its first tenant, of all that outlasts a reset."""

    rom: str | None = None
    """The hash of its ROM. It is empty if the ROM could not be read, and None before a try."""
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CardRecord:
    """What is remembered of one physical card."""

    rom: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    reshaped_at: float | None = None
    """When a layout had last changed the card, as of `settings`."""
    locked_down_in: str | None = None
    """The last boot in which the kernel has refused to let it be read."""
    attempts: tuple[Attempt, ...] = ()

    def baseline(self, reshaped_at: float | None) -> Baseline:
        """A layout sets MIG mode itself, so after one the earlier mode is no longer expected."""
        settings = dict(self.settings)
        if reshaped_at != self.reshaped_at:
            settings.pop(MIG_MODE, None)
        return Baseline(self.rom, settings)
