"""Counts how often each flavor could still boot, and finds the cards that none could get."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from node_agent.features.fleet.model import DISK, MEMORY, PCPU, VCPU, Card, FleetHost, Slots
from node_agent.features.fleet.policy import counts, scheduling
from node_agent.features.fleet.policy.request import Request
from node_agent.features.report.documents import StrandedRow
from node_agent.model.text import listed, sentence

_LACKS = {VCPU: "vCPUs", PCPU: "vCPUs", MEMORY: "memory", DISK: "disk"}

_Stock = tuple[tuple[int, int | None, int], ...]
"""A host's free devices, each as its ware, its NUMA node and its count."""


class NamedRequest(NamedTuple):
    """What one flavor asks of a host."""

    name: str
    request: Request


@dataclass(slots=True)
class Sales:
    """What could be sold on the hosts so far."""

    free: Counter[int] = field(default_factory=Counter)
    hosts: Counter[int] = field(default_factory=Counter)
    asked_for: set[int] = field(default_factory=set)
    """The flavors for which some card has the right shape. Each is its index."""
    stranded: list[StrandedRow] = field(default_factory=list)


class Seller:
    """Tries every flavor on every host. Most hosts are alike, so each answer is worked out once.

    A ware is a number for all that a flavor can tell of a device, so for all but its counts.
    """

    def __init__(self, flavors: Sequence[NamedRequest], are_all: bool) -> None:
        """Only if these `are_all` of the cloud's flavors can a card be said to have none."""
        self._flavors = flavors
        self._are_all = are_all
        self.for_other_devices: set[int] = set()
        """The flavors that have turned out to ask for something else, such as a network card."""
        self._ware_numbers: dict[object, int] = {}
        self._wares_by_card: dict[int, tuple[int, ...]] = {}
        self._wanted: dict[object, dict[int, frozenset[int]]] = {}
        self._copies: dict[tuple[int, int | None, _Stock], int] = {}

    def sell(self, hosts: Iterable[FleetHost]) -> Sales:
        sales = Sales()
        for host in hosts:
            wanted = self._wanted_on(host)
            sales.asked_for |= wanted.keys()
            copies = self._copies_on(host, wanted) if _is_open(host) else {}
            booting: set[int] = set()
            for index in filter(copies.get, copies):
                by_size = (size.copies for size in self._sizes(index, host))
                if count := min([copies[index], *by_size]):
                    sales.free[index] += count
                    sales.hosts[index] += 1
                    booting |= wanted[index]
            for card in host.cards or ():
                if why := self._why_stranded(card, host, booting, wanted, copies):
                    sales.stranded.append(StrandedRow(host.name, card.address, card.model, *why))
        return sales

    def _wares(self, card: Card) -> tuple[int, ...]:
        """Return the ware of each of the card's slots."""
        if (wares := self._wares_by_card.get(id(card))) is None:
            keys = ((card.id, _without_counts(slots)) for slots in card.slots)
            numbers = self._ware_numbers
            wares = tuple(numbers.setdefault(key, len(numbers)) for key in keys)
            self._wares_by_card[id(card)] = wares
        return wares

    def _wanted_on(self, host: FleetHost) -> dict[int, frozenset[int]]:
        """Return the wares that each flavor can get here."""
        key = host.traits, frozenset(ware for card in _devices(host) for ware in self._wares(card))
        if key not in self._wanted:
            self._wanted[key] = {}
            for index, flavor in enumerate(self._flavors):
                found = scheduling.slots_for(flavor.request, host)
                if any(card in (host.cards or ()) for card, _ in found):
                    wares = (self._wares(card)[card.slots.index(slots)] for card, slots in found)
                    self._wanted[key][index] = frozenset(wares)
                elif found:
                    self.for_other_devices.add(index)
        return self._wanted[key]

    def _copies_on(self, host: FleetHost, wanted: dict[int, frozenset[int]]) -> dict[int, int]:
        """Return how many guests of each flavor the host's free devices are enough for."""
        stock = [
            (ware, card.numa_node, slots.free)
            for card in _devices(host)
            if not card.fenced
            for ware, slots in zip(self._wares(card), card.slots, strict=True)
            if slots.free
        ]
        copies = {}
        for index, wares in wanted.items():
            key = index, host.numa_nodes, tuple(item for item in stock if item[0] in wares)
            if key not in self._copies:
                self._copies[key] = scheduling.copies_by_devices(self._flavors[index].request, host)
            copies[index] = self._copies[key]
        return copies

    def _sizes(self, index: int, host: FleetHost) -> Iterator[scheduling.Size]:
        return scheduling.sizes(self._flavors[index].request, host)

    def _why_stranded(
        self,
        card: Card,
        host: FleetHost,
        booting: set[int],
        wanted: dict[int, frozenset[int]],
        copies: dict[int, int],
    ) -> tuple[str, str] | None:
        """Return a reason and a message. `booting` has the wares that some flavor could get now."""
        state, why = counts.state_of(card, host)
        if why and state != "unknown":
            return state, sentence(f"It cannot be sold: {why}")
        free = {w for w, slots in zip(self._wares(card), card.slots, strict=True) if slots.free}
        if why or not free or free & booting or not _is_open(host):
            return None
        asking = [index for index, wares in wanted.items() if wares & free]
        if not asking:
            shapes = listed(
                slots.offer.label or slots.kind.type or slots.kind.form for slots in card.slots
            )
            return (
                ("no flavor", f"No flavor asks for its shape, {shapes}.") if self._are_all else None
            )
        if not (fitting := [index for index in asking if copies[index]]):
            names = listed(self._flavors[index].name for index in asking)
            return "too few", f"Its host has too few free devices for {names}."
        nearest = max(
            ((min(self._sizes(index, host), key=_share), index) for index in fitting),
            key=lambda pair: _share(pair[0]),
        )
        lack = _LACKS[nearest[0].resource_class]
        return f"no {lack}", f"Its host lacks the {lack} for {self._flavors[nearest[1]].name}."


def _share(size: scheduling.Size) -> float:
    return size.free / size.wanted


def _is_open(host: FleetHost) -> bool:
    return host.guests_known and not host.unavailable


def _devices(host: FleetHost) -> tuple[Card, ...]:
    return (*(host.cards or ()), *host.other_devices)


def _without_counts(slots: Slots) -> Slots:
    return replace(slots, used=0, free=0, idle=0, reserved=0)
