"""Parses a Hypervisor object into the little that a drain needs of it."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from node_agent.documents import fingerprint, parse
from node_agent.features.fleet.model import (
    MEMORY,
    PCPU,
    SIZE_CLASSES,
    VCPU,
    Alias,
    Card,
    Choice,
    FleetHost,
    Instance,
    Kind,
    Layout,
    Need,
    Offer,
    Reshapable,
    Room,
    Shapes,
    Slots,
    Versions,
)
from node_agent.features.fleet.status_documents import (
    AliasStatus,
    CardMobility,
    FleetDetails,
    FleetStatusFields,
    GuestMobility,
    Mobility,
    NeedStatus,
    RoomStatus,
    SlotsStatus,
)
from node_agent.model.hypervisor import LAYOUT_APPLIED, SHAPES_ANNOTATION, ZONE_LABEL
from node_agent.model.text import one_line
from node_agent.model.virt import QEMU
from node_agent.policy import orders
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.published import MALFORMED
from node_agent.status import Condition, LibvirtDetails, ReshapableCard, VgpuChoice

UNREADABLE = "unreadable"

_QUANTITY = re.compile(r"\+?([0-9]*\.?[0-9]*)(?:[eE]([+-]?[0-9]{1,2})|([numkMGTPE]|[KMGTPE]i))?")
_FACTORS = {
    **{unit: 1000.0**power for power, unit in enumerate("num kMGTPE", -3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)},
}

_MOST_REMEMBERED, _LONGEST_REMEMBERED = 2000, 4000

_Object = Mapping[str, Any]
T = TypeVar("T")


class HostParser:
    """A parser of Hypervisor objects. Its hosts share equal parts, to save memory."""

    def __init__(self, with_shapes: bool = False) -> None:
        self._with_shapes = with_shapes
        self._shared: dict[object, Any] = {}
        self._by_text: dict[tuple[object, bytes], Any] = {}

    def parse(self, document: _Object, with_guests: bool = False) -> FleetHost:
        """Parse one object. A malformed one makes only that host unavailable."""
        name = one_line(document["metadata"]["name"], 253)
        try:
            return self._parse(name, document, with_guests)
        except MALFORMED:
            return FleetHost(name, unavailable=UNREADABLE)

    def _parse(self, name: str, document: _Object, with_guests: bool) -> FleetHost:
        spec = document.get("spec") or {}
        status = parse(document.get("status") or {}, FleetStatusFields)
        details = status.gpu or FleetDetails()
        mobility = details.mobility or Mobility()
        libvirt = details.libvirt or LibvirtDetails()
        backend = libvirt.backend or (status.domain_capabilities or {}).get("hypervisorType")
        cards = tuple(self._once(_card, card) for card in mobility.cards or ())
        versions = Versions(
            _text(libvirt.version),
            _text(libvirt.hypervisor_version),
            _text(details.kernel),
            _text(mobility.nova_version),
            next((c.driver for c in cards if c.driver and c.id.startswith(NVIDIA)), None),
        )
        conditions = {condition.type: condition for condition in status.conditions or ()}
        draining = bool(spec.get("maintenance"))
        traits = [
            *(details.traits or ()),
            *mobility.other_traits,
            *(spec.get("customTraits") or ()),
        ]
        return FleetHost(
            name,
            zone=_text((document["metadata"].get("labels") or {}).get(ZONE_LABEL)),
            backend=QEMU if backend == "kvm" else _text(backend),
            unavailable="in maintenance" if draining else _unavailable(conditions, mobility),
            versions=self._share(versions),
            free_vcpus=_least(_free(status, "cpu", 1), mobility.room, VCPU, PCPU),
            free_memory_mib=_least(_free(status, "memory", 1 << 20), mobility.room, MEMORY),
            cards=None if mobility.cards is None else self._share(cards),
            guests_known=mobility.guests is not None,
            layout_drift=self._share(_layout_drift(conditions)),
            draining=draining,
            guests=self._guests(mobility) if with_guests else None,
            agent_version=_text(details.agent_version),
            traits=self._once(_traits, traits),
            aliases=self._once(_aliases, mobility.aliases),
            numa_nodes=len(libvirt.cells or details.numa_nodes or ()) or None,
            other_devices=tuple(self._once(_card, device) for device in mobility.other_devices),
            permits_post_copy=mobility.permits_post_copy,
            leaves_for_older_hypervisor=mobility.leaves_for_older_hypervisor,
            shapes=self._shapes(document) if self._with_shapes else None,
            room=tuple(
                Room(name, _count(room.free), _count(room.max_unit))
                for name in SIZE_CLASSES
                if (room := mobility.room.get(name))
            ),
        )

    def _shapes(self, document: _Object) -> Shapes:
        text = (document["metadata"].get("annotations") or {}).get(SHAPES_ANNOTATION)
        published = ((document.get("status") or {}).get("gpu") or {}).get("reshapable") or {}
        cards = tuple(
            Reshapable(
                card.gpu,
                card.tag,
                card.can_share,
                card.can_pass_through,
                card.becoming,
                card.changed_at,
                card.answered,
            )
            for card in parse(published.get("cards") or [], list[ReshapableCard])
        )
        choices = self._once(_choices, published.get("types") or [])
        return Shapes(cards, choices, text, orders.read(text))

    def _guests(self, mobility: Mobility) -> tuple[Instance, ...] | None:
        """Return None if the object lacks the guests, or they are malformed."""
        try:
            return tuple(map(self._instance, parse(mobility.guests, list[GuestMobility])))
        except MALFORMED:
            return None

    def _instance(self, guest: GuestMobility) -> Instance:
        return Instance(
            one_line(guest.id),
            one_line(guest.name),
            guest.running,
            _count(guest.vcpus),
            _count(guest.memory_mib),
            needs=self._once(_needs, guest.needs),
            other_devices=tuple(map(one_line, guest.other_devices)),
            unknown_devices=tuple(map(one_line, guest.unknown_devices)),
            cards=self._share(tuple(map(one_line, guest.cards))),
        )

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(value, value)

    def _once(self, build: Callable[[Any], T], part: object) -> T:
        """Parse a part only the first time that it is seen. Most hosts of a fleet are alike."""
        key = build, fingerprint(part)
        if (found := self._by_text.get(key)) is None:
            if len(self._by_text) >= _MOST_REMEMBERED or len(key[1]) > _LONGEST_REMEMBERED:
                return cast(T, self._share(build(part)))
            found = self._by_text[key] = self._share(build(part))
        return cast(T, found)


def quantity(value: object) -> float:
    """Parse a Kubernetes quantity, such as 1500m or 2Gi."""
    found = _QUANTITY.fullmatch(str(value))
    if not found:
        raise ValueError(f"{value!r} is not a quantity")
    return float(f"{found[1]}e{found[2] or 0}") * _FACTORS[found[3] or " "]


def _needs(needs: Iterable[NeedStatus]) -> tuple[Need, ...]:
    return tuple(
        Need(_kind(need, need.card), one_line(need.model), _text(need.obstacle)) for need in needs
    )


def _choices(published: object) -> tuple[Choice, ...]:
    return tuple(
        Choice(
            one_line(kind.model), one_line(kind.id), one_line(kind.name), _count(kind.count) or None
        )
        for kind in parse(published, list[VgpuChoice])
    )


def _traits(names: Iterable[str]) -> frozenset[str]:
    return frozenset(sys.intern(one_line(name, 255)) for name in names)


def _aliases(aliases: Iterable[AliasStatus]) -> tuple[Alias, ...]:
    return tuple(
        Alias(
            one_line(alias.name),
            vendor=_text(alias.vendor),
            product=_text(alias.product),
            device_type=_text(alias.device_type),
            resource_class=_text(alias.resource_class),
            traits=_traits(alias.traits),
            numa_policy=one_line(alias.numa_policy or "legacy"),
            in_placement=alias.in_placement,
            live_migratable=alias.live_migratable,
        )
        for alias in aliases
    )


def _slots(slots: SlotsStatus, card: str) -> Slots:
    offer = Offer(
        _text(slots.resource_class),
        _traits(slots.traits),
        _text(slots.device_type),
        _text(slots.product),
        None if slots.per_provider is None else _count(slots.per_provider),
        _text(slots.label),
    )
    return Slots(
        _kind(slots, card),
        _count(slots.used),
        _count(slots.free),
        _count(slots.idle),
        slots.live_migratable,
        _count(slots.reserved),
        offer,
        slots.one_time_use,
        slots.tagged_not_live,
    )


def _card(card: CardMobility) -> Card:
    return Card(
        one_line(card.id),
        one_line(card.model),
        fenced=card.fenced,
        held=card.held,
        unhealthy=card.unhealthy,
        unknown=card.unknown,
        in_plugin=card.in_plugin,
        slots=tuple(_slots(slots, card.id) for slots in card.slots),
        layouts=tuple(
            Layout(tuple(map(one_line, layout.types)), _count(layout.room))
            for layout in card.layouts
        ),
        fenced_by=tuple(map(one_line, card.fenced_by)),
        numa_node=None if card.numa_node is None else _count(card.numa_node),
        driver=_text(card.driver_version),
        firmware=_text(card.firmware_version),
        address=_text(card.gpu),
    )


def _kind(device: SlotsStatus | NeedStatus, card: str) -> Kind:
    return Kind(one_line(device.form), one_line(card), one_line(device.type or ""))


def _unavailable(conditions: Mapping[str, Condition], mobility: Mobility) -> str | None:
    def status(name: str) -> str | None:
        return conditions[name].status if name in conditions else None

    if mobility.decommissioned:
        return "decommissioned"
    if status("Onboarding") == "True" and conditions["Onboarding"].reason != "Aborted":
        return "still onboarding"
    if mobility.disabled or status("HypervisorDisabled") == "True":
        return "disabled"
    return "not Ready" if status("Ready") == "False" else None


def _layout_drift(conditions: Mapping[str, Condition]) -> tuple[str, str] | None:
    found = conditions.get(LAYOUT_APPLIED)
    if found and found.status == "False":
        return one_line(found.reason, 80), one_line(found.message)
    return None


def _free(status: FleetStatusFields, resource: str, unit: int) -> int | None:
    """Return what is free of a resource. effectiveCapacity is preferred: it includes overcommit."""
    capacities = (status.capacity or {}) | (status.effective_capacity or {})
    if capacities.get(resource) is None:
        return None
    used = (status.allocation or {}).get(resource, 0)
    return max(0, int((quantity(capacities[resource]) - quantity(used)) / unit + 1e-6))


def _least(stated: int | None, room: Mapping[str, RoomStatus], *classes: str) -> int | None:
    """Cortex goes by the object's capacity and Nova by Placement, so a guest must fit both."""
    amounts = [_count(room[name].free) for name in classes if name in room]
    if not amounts:
        return stated
    return sum(amounts) if stated is None else min(stated, sum(amounts))


def _count(value: int | None) -> int:
    return max(0, value or 0)


def _text(value: Any) -> str | None:
    return sys.intern(one_line(value)) if value else None
