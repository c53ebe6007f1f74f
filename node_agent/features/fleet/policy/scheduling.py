"""Tries a flavor's request on one host, in the steps that Nova's scheduler takes."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from node_agent.features.fleet.model import (
    DISK,
    MDEV,
    MEMORY,
    PCPU,
    VCPU,
    Alias,
    Card,
    FleetHost,
    Slots,
)
from node_agent.features.fleet.policy import counts
from node_agent.features.fleet.policy.request import Ask, Request, Traits
from node_agent.model.nova import TYPE_PF
from node_agent.model.text import counted, listed
from node_agent.policy.traits import custom_name

STEPS = ("available", "alias", "traits", "class", "count", "NUMA", "size")
_UNITS = {VCPU: "vCPUs", PCPU: "dedicated CPUs", MEMORY: "MiB of memory", DISK: "GB of disk"}
_MOST_COPIES = 4096


@dataclass(frozen=True, slots=True)
class Stop:
    """The step at which a host is ruled out, why, and what would let it pass."""

    step: str
    reason: str
    remedy: str
    short: float = 0
    """How far it is from passing that step."""


class _Devices(NamedTuple):
    """One card's devices of one kind."""

    card: Card
    slots: Slots

    @property
    def free(self) -> int:
        """Nova does not know that a card is unfit, unless it is fenced."""
        return 0 if self.card.fenced else self.slots.free


class Size(NamedTuple):
    """What a guest needs of the host's CPUs, memory or disk, and what it can have."""

    resource_class: str
    wanted: int
    free: int

    @property
    def copies(self) -> int:
        return self.free // self.wanted


def sizes(request: Request, host: FleetHost) -> Iterator[Size]:
    """Yield each limit that is known of the host."""
    for room in host.room:
        if wanted := request.sizes.get(room.resource_class):
            free = room.free if wanted <= room.max_unit else min(room.free, room.max_unit)
            yield Size(room.resource_class, wanted, free)
    # A disk may be another provider's, but CPUs are always the host's own.
    for name in (VCPU, PCPU) if host.room else ():
        if name in request.sizes and all(room.resource_class != name for room in host.room):
            yield Size(name, request.sizes[name], 0)
    if request.vcpus and host.free_vcpus is not None:
        yield Size(VCPU, request.vcpus, host.free_vcpus)
    if request.memory_mib and host.free_memory_mib is not None:
        yield Size(MEMORY, request.memory_mib, host.free_memory_mib)


def slots_for(request: Request, host: FleetHost) -> list[tuple[Card, Slots]]:
    """Return the host's devices of the kinds that the request asks for."""
    return [*_Trial(request, host).wanted()]


def copies_by_devices(request: Request, host: FleetHost) -> int:
    return _Trial(request, host).copies()


def try_host(request: Request, host: FleetHost) -> Stop | None:
    return next(_Trial(request, host).stops(), None)


class _Trial:
    """Narrows down the devices that each part of a request could get."""

    def __init__(self, request: Request, host: FleetHost) -> None:
        self._request, self._host = request, host
        cards = (*(host.cards or ()), *host.other_devices)
        offered = [_Devices(card, slots) for card in cards for slots in card.slots]
        self._asks = [(ask, list(offered)) for ask in request.asks]

    def stops(self) -> Iterator[Stop]:
        """Yield what stops the host. Only the first is certain."""
        host = self._host
        if host.unavailable:
            yield Stop("available", f"It is {host.unavailable}.", "Return it to service.")
        if self._asks and (host.cards is None or (host.cards and not host.guests_known)):
            yield Stop("available", "Its free GPUs are unknown.", "Check its agent and libvirt.")
        for step in (self._alias, self._traits, self._class, self._count, self._numa, self._size):
            yield from step()

    def wanted(self) -> list[_Devices]:
        """Return the devices that the request can be given, whether or not they are free."""
        if any(next(step(), None) for step in (self._alias, self._traits, self._class)):
            return []
        return [devices for _, found in self._asks for devices in found]

    def copies(self) -> int:
        """Return how many such guests the free devices are enough for."""
        request, nodes = self._request, self._host.numa_nodes
        if not self.wanted() or (nodes and (request.numa_nodes or 0) > nodes):
            return 0
        (ask, found), *others = self._asks
        if ask.count == 1 and not others and request.numa_nodes is None:
            return sum(devices.free for devices in found)
        count = 0
        gone: dict[int, int] = {}
        for may in self._placements():
            while count < _MOST_COPIES and not self._allot(may, gone):
                count += 1
        return count

    def _narrow(
        self, keep: Callable[[Ask, _Devices], bool]
    ) -> Iterator[tuple[Ask, list[_Devices]]]:
        """Keep only some devices. Yield each ask that this leaves without any, and what it had."""
        for ask, found in self._asks:
            before = list(found)
            found[:] = (each for each in found if keep(ask, each))
            if not found:
                yield ask, before

    def _alias(self) -> Iterator[Stop]:
        for refusal in filter(None, (ask.refusal for ask in self._request.asks)):
            yield Stop("alias", refusal, "Keep one definition, on the API and compute hosts.")
        for ask, had in self._narrow(
            lambda ask, each: ask.aliases is None or bool(_naming(ask, each))
        ):
            if ask.aliases == ():
                remedy = "Correct the flavor, or add the alias on the API and compute hosts."
                yield Stop("alias", f"No host's nova.conf has the alias {ask.name}.", remedy)
            elif ask.aliases:
                types = {
                    d.slots.offer.device_type
                    for d in had
                    if any(_has_ids(a, d) for a in ask.aliases)
                }
                if found := next(filter(None, types), None):
                    reason = f"Its device is {found}, which the alias {ask.name} does not ask for."
                    yield Stop("alias", reason, f"Give the alias the device_type {found}.")
                reason = f"It passes through no device of the alias {ask.name}."
                yield Stop("alias", reason, "Add a device_spec, if it has such a card.", 1)
        for ask, _ in self._narrow(_is_as_migratable):
            tag = "true" if ask.aliases and ask.aliases[0].live_migratable else "false"
            reason = f"The alias {ask.name} asks for devices that are tagged live_migratable {tag}."
            yield Stop("alias", reason, "Tag its device_spec so, or take the key out of the alias.")

    def _traits(self) -> Iterator[Stop]:
        root, wanted = self._host.traits, self._request.traits
        # A trait of the unnumbered group may be on the root, or on a provider of that group.
        sharing = [found for ask, found in self._asks if ask.aliases is None and ask.traits is None]
        anywhere = root.union(*(each.slots.offer.traits for found in sharing for each in found))
        yield from _of_traits(wanted.required - anywhere, wanted.forbidden & root, "The host")
        beyond_root = Traits(
            wanted.required - root if len(sharing) == 1 else set(), wanted.forbidden
        )

        def groups(ask: Ask, devices: _Devices) -> list[Traits]:
            if ask.aliases is None:
                return [ask.traits or beyond_root]
            return [
                Traits(set(a.traits) if a.in_placement else set()) for a in _naming(ask, devices)
            ]

        def has_them(ask: Ask, devices: _Devices) -> bool:
            own = devices.slots.offer.traits
            return any(g.required <= own and not g.forbidden & own for g in groups(ask, devices))

        for ask, had in self._narrow(has_them):
            if nearest := next((d for d in had if _has_class(ask, d)), next(iter(had), None)):
                group, own = groups(ask, nearest)[0], nearest.slots.offer.traits
                subject = f"Its {nearest.card.model}"
                yield from _of_traits(group.required - own, group.forbidden & own, subject)

    def _class(self) -> Iterator[Stop]:
        for ask, had in self._narrow(_has_class):
            wanted = _class_of(ask.aliases[0], had[0]) if ask.aliases else ask.name
            classes = sorted({each.slots.offer.resource_class or "" for each in had} - {""})
            if ask.aliases and not classes:
                reason = f"Its devices of the alias {ask.name} are not in Placement."
                yield Stop("class", reason, "Set [pci] report_in_placement = true on it.")
            has = f", but {listed(classes)}" if classes else ""
            remedy = "Make the flavor and its nova.conf name the same class."
            yield Stop("class", f"It offers no {wanted}{has}.", remedy, int(not classes))

    def _count(self) -> Iterator[Stop]:
        if lacking := self._allot(lambda ask, card: True, {}):
            ask, found, short = lacking
            free = sum(each.free for each in found)
            reason = f"It has {free} free of {ask.name}, and the flavor needs {ask.count}."
            if free >= ask.count:
                reason = (
                    f"It has {free} free of {ask.name}, but not {ask.count} that can go together."
                )
                remedy = "One provider serves a request group, so ask for 1 in each of several."
                yield Stop("count", reason, remedy, short)
            held = counts.why_not_free([each.card for each in found if not each.free], self._host)
            others = ", ".join(f"{counted(count, 'card')} {why}" for why, count in held.items())
            remedy = "Free one of those." if short <= held.total() else "It needs more cards."
            yield Stop(
                "count", f"{reason} The rest: {others}." if others else reason, remedy, short
            )

    def _numa(self) -> Iterator[Stop]:
        request, nodes = self._request, self._host.numa_nodes
        if request.numa_nodes is None or nodes is None:
            return
        if request.numa_nodes > nodes:
            reason = (
                f"It has {counted(nodes, 'NUMA node')}, and the flavor needs {request.numa_nodes}."
            )
            yield Stop("NUMA", reason, "Lower hw:numa_nodes.", request.numa_nodes - nodes)
        if all(self._allot(may, {}) for may in self._placements()):
            reason = f"Its free devices are not on {counted(request.numa_nodes, 'NUMA node')}."
            remedy = "Set hw:pci_numa_affinity_policy=preferred, or raise hw:numa_nodes."
            yield Stop("NUMA", reason, remedy)

    def _placements(self) -> Iterator[Callable[[Ask, Card], bool]]:
        """Yield, for each set of NUMA nodes that the guest could have, which cards it may get."""
        count = self._request.numa_nodes
        if count is None or self._host.numa_nodes is None:
            yield lambda ask, card: True
            return
        with_cards = {card.numa_node for card in self._host.cards or ()} - {None}
        choices = itertools.combinations(with_cards, min(count, len(with_cards)))
        yield from map(self._is_near, itertools.islice(choices, 1000))

    def _is_near(self, nodes: Collection[int | None]) -> Callable[[Ask, Card], bool]:
        def is_near(ask: Ask, card: Card) -> bool:
            # Nova gives a vGPU no NUMA affinity. Sockets are not published, and so not checked.
            policy = ask.aliases and (self._request.numa_policy or ask.aliases[0].numa_policy)
            allowed = {"required": nodes, "legacy": (*nodes, None)}.get(policy or "")
            return allowed is None or card.numa_node in allowed

        return is_near

    def _size(self) -> Iterator[Stop]:
        for size in sizes(self._request, self._host):
            if not size.copies:
                amount = f"{size.free} {_UNITS[size.resource_class]}"
                amount = "1 vCPU" if amount == "1 vCPUs" else amount
                reason = f"It has {amount} free, and the flavor needs {size.wanted}."
                remedy = "Move a guest away, or use a smaller flavor."
                yield Stop("size", reason, remedy, 1 - size.free / size.wanted)

    def _allot(
        self, may: Callable[[Ask, Card], bool], gone: dict[int, int]
    ) -> tuple[Ask, list[_Devices], int] | None:
        """Give out one guest's devices, the narrowest choice first. Return an ask that is short.

        `gone` is what earlier guests have got. If this guest gets all, its devices are added.
        """
        taken: dict[int, int] = {}
        for ask, found in sorted(self._asks, key=lambda each: (len(each[1]), -each[0].count)):
            allowed = [each for each in found if may(ask, each.card)]
            limits = [
                self._limit(ask, each, taken.get(id(each), 0), gone.get(id(each), 0))
                for each in allowed
            ]
            if ask.aliases is None:  # One provider gives it all.
                fitting = [at for at, limit in enumerate(limits) if limit >= ask.count]
                chosen = min(fitting, key=limits.__getitem__, default=None)
                if chosen is None:
                    return ask, found, ask.count - max(limits, default=0)
                allowed, limits = [allowed[chosen]], [ask.count]
            needed = ask.count
            for each, limit in zip(allowed, limits, strict=True):
                taken[id(each)] = taken.get(id(each), 0) + min(needed, limit)
                needed -= min(needed, limit)
            if needed:
                return ask, found, needed
        for key, count in taken.items():
            gone[key] = gone.get(key, 0) + count
        return None

    def _limit(self, ask: Ask, devices: _Devices, taken: int, gone: int) -> int:
        left, per_provider = devices.free - gone - taken, devices.slots.offer.per_provider
        is_grouped = ask.traits or any(each.in_placement for each in ask.aliases or ())
        if self._request.isolate and is_grouped and per_provider is None:
            return 0 if taken else min(left, 1 if ask.aliases else left)
        return min(left, per_provider or left) if ask.aliases is None else left


def _has_ids(alias: Alias, devices: _Devices) -> bool:
    vendor, _, product = devices.card.id.partition(":")
    product = devices.slots.offer.product or product
    is_pci = devices.slots.kind.form != MDEV
    return is_pci and alias.vendor in (None, vendor) and alias.product in (None, product)


def _naming(ask: Ask, devices: _Devices) -> Sequence[Alias]:
    """Return the definitions that mean these devices. Nova gives a PF only to one that says so."""
    found = devices.slots.offer.device_type
    types = (found,) if found == TYPE_PF else (found, None)
    return [
        each for each in ask.aliases or () if _has_ids(each, devices) and each.device_type in types
    ]


def _is_as_migratable(ask: Ask, devices: _Devices) -> bool:
    """The key counts only if all definitions agree on it. An untagged device serves neither."""
    wanted = {alias.live_migratable for alias in ask.aliases or ()}
    if wanted == {True}:
        return devices.slots.live_migratable
    return devices.slots.tagged_not_live or wanted != {False}


def _class_of(alias: Alias, devices: _Devices) -> str:
    vendor, _, product = devices.card.id.partition(":")
    return alias.resource_class or custom_name(
        "PCI", vendor, devices.slots.offer.product or product
    )


def _has_class(ask: Ask, devices: _Devices) -> bool:
    offered = devices.slots.offer.resource_class
    if ask.aliases is None:
        return offered == ask.name
    return any(
        not a.in_placement or offered == _class_of(a, devices) for a in _naming(ask, devices)
    )


def _of_traits(lacking: set[str], forbidden: set[str], subject: str) -> Iterator[Stop]:
    if lacking:
        remedy = "If it should have that, see its `node-agent doctor`. Else correct the flavor."
        yield Stop("traits", f"{subject} lacks {listed(sorted(lacking))}.", remedy, len(lacking))
    if forbidden:
        reason = f"{subject} has {listed(sorted(forbidden))}, which the flavor forbids."
        yield Stop("traits", reason, "Mend what set the trait, or correct the flavor.")
