"""What is remembered of each card's health, across restarts and reboots."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress, PciId
from node_agent.model.reasons import FaultReason
from node_agent.model.task import TaskRecord
from node_agent.model.text import one_line
from node_agent.model.use import Use

ABSENT_AT_BOOT = "absentAtBoot"
"""The counter of the reboots that have not brought a card back."""
REASON_LIMIT = 200
"""The most characters of a fence's reason."""


class Lasts(enum.StrEnum):
    """How long a fault lasts."""

    WHILE_SEEN = "whileSeen"
    UNTIL_QUIET = "untilQuiet"
    UNTIL_RESET = "untilReset"
    UNTIL_UNFENCE = "untilUnfence"


@dataclass(frozen=True, slots=True)
class Fault:
    """One thing that is wrong with a card."""

    reason: str
    message: str
    """It holds no figures that keep changing, which would rewrite the status each time."""
    health: Health
    lasts: Lasts
    at: float
    """When the fault began or, for one that lasts until quiet, when it last happened."""
    is_site_rule: bool = False
    """Whether only the site's Xid list or a vendor's file makes it a fault."""

    @property
    def is_absence(self) -> bool:
        return self.reason in (FaultReason.GONE, FaultReason.OFF_BUS)


@dataclass(frozen=True, slots=True)
class FenceRequest:
    """A fence that a person, a finding or a feature has asked for."""

    reason: str
    since: float
    asked_as: PciAddress | None = None
    """The address under which the annotation names the card, which it may have left since."""


@dataclass(frozen=True, slots=True)
class Hold:
    """The fence that faults call for. It outlasts them by the hold-down."""

    reason: str
    since: float
    certain: bool
    """False if only the site's own rules call for it, in which case `max_fenced` applies."""
    enforced: bool = False
    recovered_at: float | None = None


@dataclass(frozen=True, slots=True)
class Card:
    """The stored record of one card: its identity, error counters, faults and fences."""

    address: PciAddress
    id: PciId
    vendor: str
    model: str
    subsystem: PciId | None = None
    serial: str | None = None
    numa_node: int | None = None
    driver: str | None = None
    """The last driver that the card was bound to."""
    silent_since: float | None = None
    widest_link: int | None = None
    counters: Mapping[str, int] = field(default_factory=dict)
    faults: tuple[Fault, ...] = ()
    hold: Hold | None = None
    relapses: int = 0
    lifted_at: float | None = None
    fences: Mapping[str, FenceRequest] = field(default_factory=dict)
    """The fences that have been asked for, by source."""
    tasks: Mapping[str, TaskRecord] = field(default_factory=dict)
    """The changes that have not ended, by fence source. At most one of them is running."""
    upstream: tuple[str, ...] = ()
    """Its root bus and each port down to the card, as they were last numbered."""
    use: Use | None = None
    """None stands for a card of which nothing is known, and so is not clean."""
    tag: str | None = None
    """A name that stays with the card when it moves, and that a replacement does not get."""
    slot: str | None = None
    uuid: str | None = None
    """As last seen. A card that is gone or on vfio-pci does not tell."""
    records: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What features remember of this physical card, each as JSON under a name of its own."""
    unconfirmed_uuid: str | None = None
    """Its UUID before a reboot, after which it may be another card. A driver will tell."""
    firmware: str | None = None
    """As last seen."""
    type_names: Mapping[str, str] = field(default_factory=dict)
    """The names of its vendor VFIO types by number. A full card no longer lists them."""

    @property
    def last_uuid(self) -> str | None:
        return self.uuid or self.unconfirmed_uuid

    @property
    def is_fenced(self) -> bool:
        return self.is_fenced_on_request or bool(self.hold and self.hold.enforced)

    @property
    def is_fenced_on_request(self) -> bool:
        return bool(self.fences) or any(task.is_fence for task in self.tasks.values())

    @property
    def fence_requests(self) -> dict[str, FenceRequest]:
        """The fences that have been asked for, with those of the card's tasks, by source."""
        requests = dict(self.fences)
        for source, task in self.tasks.items():
            if task.is_fence:
                since = requests[source].since if source in requests else task.since
                requests[source] = FenceRequest(one_line(task.reason, REASON_LIMIT), since)
        return requests

    def with_fence(self, source: str, request: FenceRequest | None) -> "Card":
        """Return the card with this source's fence set, or lifted for None."""
        if self.fences.get(source) == request:
            return self
        others = {name: other for name, other in self.fences.items() if name != source}
        return replace(self, fences=others if request is None else {**others, source: request})

    def fenced_for(self, source: str, reason: str | None, now: float) -> "Card":
        """Return the card with a fence for this reason, or with none. A fence keeps its start."""
        if reason is None:
            return self.with_fence(source, None)
        since = self.fences[source].since if source in self.fences else now
        return self.with_fence(source, FenceRequest(one_line(reason, REASON_LIMIT), since))

    @property
    def unhealthy(self) -> tuple[Fault, ...]:
        return tuple(fault for fault in self.faults if fault.health is Health.UNHEALTHY)


@dataclass(frozen=True, slots=True)
class SwitchFault:
    """A fatal SXid that an NVSwitch has logged since the fabric was last reset."""

    switch: PciAddress
    sxid: int


@dataclass(frozen=True, slots=True)
class History:
    """The stored records of all of a host's cards."""

    cards: tuple[Card, ...] = ()
    boot: str | None = None
    log_position: int = -1
    """The position of the last kernel message that has been counted in this boot."""
    log_time: int = -1
    """The same in microseconds, for the syslog call, which gives no positions."""
    switch_faults: tuple[SwitchFault, ...] = ()
    vacated: frozenset[PciAddress] = frozenset()
    """The addresses that forgotten or moved cards have left. Nova keeps their providers."""
    tenants: frozenset[str] = frozenset()
    """The ids of the guests and the allocations that were last seen to hold a card."""

    @property
    def fenced(self) -> frozenset[PciAddress]:
        return frozenset(card.address for card in self.cards if card.is_fenced)

    @property
    def being_reshaped(self) -> frozenset[PciAddress]:
        return frozenset(
            card.address
            for card in self.cards
            if any(task.changes_shape and task.is_under_way for task in card.tasks.values())
        )

    @property
    def uses(self) -> dict[PciAddress, Use]:
        return {card.address: card.use for card in self.cards if card.use}

    def card(self, address: PciAddress) -> Card | None:
        return next((card for card in self.cards if card.address == address), None)

    def cards_unlike(self, other: "History") -> set[PciAddress]:
        """Return the cards whose records differ in the two histories, or are in only one."""
        if self.cards == other.cards:
            return set()
        addresses = {card.address for card in (*self.cards, *other.cards)}
        return {address for address in addresses if self.card(address) != other.card(address)}

    def can_be_rebuilt_from(self, earlier: "History") -> bool:
        """Whether the only news is of healthy cards that are new, or have another driver.

        The next scan would find that again, so it need not be saved before it is published.
        """
        # A card that comes can take over an address that another has left.
        if replace(self, cards=earlier.cards, vacated=self.vacated | earlier.vacated) != earlier:
            return False
        for address in self.cards_unlike(earlier):
            card = self.card(address)
            if card is None or card.faults or card.is_fenced or card.silent_since is not None:
                return False
            was = earlier.card(address)
            if was and replace(was, driver=card.driver) != card:
                return False
        return True

    def with_card(self, card: Card) -> "History":
        cards = (card if each.address == card.address else each for each in self.cards)
        return replace(self, cards=tuple(cards))

    def changing(self, changes: Mapping[PciAddress, "CardChange"]) -> "History":
        """Return the history with each change made to its card, if that is still on record."""
        cards = (changes[c.address](c) if c.address in changes else c for c in self.cards)
        return replace(self, cards=tuple(cards))


CardChange = Callable[[Card], Card]
