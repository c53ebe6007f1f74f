"""The events of one slot, and what was last known of the card in it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from node_agent.model.pci import PciAddress


class Kind(enum.StrEnum):
    """The kinds of event that the history itself knows. A task's has its purpose's name."""

    CARD = "card"
    FAULT = "fault"
    FENCE = "fence"
    RESET = "reset"
    USE = "use"


@dataclass(frozen=True, slots=True)
class Identity:
    """Which physical card an event is about."""

    tag: str
    model: str
    serial: str | None = None

    def is_same(self, other: "Identity") -> bool:
        """The serial number also knows a card that was taken out, forgotten and put back."""
        return self.tag == other.tag or (self.serial is not None and self.serial == other.serial)


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that has happened to a card."""

    time: float
    address: PciAddress
    card: Identity
    kind: str
    """Each kind is trimmed apart, so that a busy card keeps its faults."""
    message: str
    lines: tuple[str, ...] = ()
    """The kernel's lines, or the checks and the output of the site's command."""
    is_breakdown: bool = False
    """Whether it is the start of a fault that makes the card Unhealthy."""


@dataclass(frozen=True, slots=True)
class Standing:
    """The state of the card in a slot. An event is a difference between two of these."""

    address: PciAddress
    card: Identity
    faults: Mapping[str, str] = field(default_factory=dict)
    """The health that each fault causes, by its reason."""
    fences: Mapping[str, str] = field(default_factory=dict)
    """The reason of each fence source."""
    holders: Mapping[str, str] = field(default_factory=dict)
    """The name of each holder, by its kind and id."""


@dataclass(frozen=True, slots=True)
class SlotLog:
    """The content of one slot's file."""

    standing: Standing | None = None
    events: tuple[Event, ...] = ()
