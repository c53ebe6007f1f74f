"""Parses a Hypervisor object into the little that a drain needs of it."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from node_agent.features.fleet.model import (
    Alias,
    Card,
    FleetHost,
    Instance,
    Kind,
    Layout,
    Need,
    Offer,
    Slots,
    Versions,
)
from node_agent.model.hypervisor import LAYOUT_APPLIED
from node_agent.model.text import one_line
from node_agent.model.virt import QEMU
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.published import MALFORMED

ZONE_LABEL = "topology.kubernetes.io/zone"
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

    def __init__(self) -> None:
        self._shared: dict[object, Any] = {}
        self._by_text: dict[tuple[object, str], Any] = {}

    def parse(self, document: _Object, with_guests: bool = False) -> FleetHost:
        """Parse one object. A malformed one makes only that host unavailable."""
        name = one_line(document["metadata"]["name"], 253)
        try:
            return self._parse(name, document, with_guests)
        except MALFORMED:
            return FleetHost(name, unavailable=UNREADABLE)

    def _parse(self, name: str, document: _Object, with_guests: bool) -> FleetHost:
        spec, status = document.get("spec") or {}, document.get("status") or {}
        details = status.get("gpu") or {}
        mobility, libvirt = details.get("mobility") or {}, details.get("libvirt") or {}
        backend = libvirt.get("backend") or (status.get("domainCapabilities") or {}).get(
            "hypervisorType"
        )
        cards = tuple(self._once(_card, card) for card in mobility.get("cards", ()))
        versions = Versions(
            _text(libvirt.get("version")),
            _text(libvirt.get("hypervisorVersion")),
            _text(details.get("kernel")),
            _text(mobility.get("novaVersion")),
            next((c.driver for c in cards if c.driver and c.id.startswith(NVIDIA)), None),
        )
        conditions = {each["type"]: each for each in status.get("conditions") or ()}
        draining = bool(spec.get("maintenance"))
        traits = (details.get("traits"), mobility.get("otherTraits"), spec.get("customTraits"))
        return FleetHost(
            name,
            zone=_text((document["metadata"].get("labels") or {}).get(ZONE_LABEL)),
            backend=QEMU if backend == "kvm" else _text(backend),
            unavailable="in maintenance" if draining else _unavailable(conditions, mobility),
            versions=self._share(versions),
            free_vcpus=_free(status, "cpu", 1),
            free_memory_mib=_free(status, "memory", 1 << 20),
            cards=self._share(cards) if "cards" in mobility else None,
            guests_known=mobility.get("guests") is not None,
            layout_drift=self._share(_layout_drift(conditions)),
            draining=draining,
            guests=self._guests(mobility) if with_guests else None,
            agent_version=_text(details.get("agentVersion")),
            traits=self._once(_traits, [name for each in traits for name in each or ()]),
            aliases=self._once(_aliases, mobility.get("aliases", ())),
            numa_nodes=len(libvirt.get("cells") or details.get("numaNodes") or ()) or None,
        )

    def _guests(self, mobility: _Object) -> tuple[Instance, ...] | None:
        """Return None if the object lacks the guests, or they are malformed."""
        try:
            return tuple(map(self._instance, mobility["guests"]))
        except MALFORMED:
            return None

    def _instance(self, guest: _Object) -> Instance:
        return Instance(
            one_line(guest["id"]),
            one_line(guest["name"]),
            bool(guest["running"]),
            _count(guest.get("vcpus", 0)),
            _count(guest.get("memoryMiB", 0)),
            needs=self._once(_needs, guest.get("needs", ())),
            other_devices=tuple(map(one_line, guest.get("otherDevices", ()))),
            unknown_devices=tuple(map(one_line, guest.get("unknownDevices", ()))),
        )

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(value, value)

    def _once(self, parse: Callable[[Any], T], part: object) -> T:
        """Parse a part only the first time that it is seen. Most hosts of a fleet are alike."""
        key = parse, repr(part)
        if (found := self._by_text.get(key)) is None:
            if len(self._by_text) >= _MOST_REMEMBERED or len(key[1]) > _LONGEST_REMEMBERED:
                return cast(T, self._share(parse(part)))
            found = self._by_text[key] = self._share(parse(part))
        return cast(T, found)


def quantity(value: object) -> float:
    """Parse a Kubernetes quantity, such as 1500m or 2Gi."""
    found = _QUANTITY.fullmatch(str(value))
    if not found:
        raise ValueError(f"{value!r} is not a quantity")
    return float(f"{found[1]}e{found[2] or 0}") * _FACTORS[found[3] or " "]


def _needs(needs: Iterable[_Object]) -> tuple[Need, ...]:
    return tuple(
        Need(_kind(each, each["card"]), one_line(each["model"]), _text(each.get("obstacle")))
        for each in needs
    )


def _traits(names: Iterable[str]) -> frozenset[str]:
    return frozenset(sys.intern(one_line(each, 255)) for each in names)


def _aliases(aliases: Iterable[_Object]) -> tuple[Alias, ...]:
    return tuple(
        Alias(
            one_line(each["name"]),
            vendor=_text(each.get("vendor")),
            product=_text(each.get("product")),
            device_type=_text(each.get("deviceType")),
            resource_class=_text(each.get("resourceClass")),
            traits=_traits(each.get("traits", ())),
            numa_policy=one_line(each.get("numaPolicy", "legacy")),
            in_placement=bool(each.get("inPlacement")),
        )
        for each in aliases
    )


def _offer(slots: _Object) -> Offer:
    return Offer(
        _text(slots.get("resourceClass")),
        _traits(slots.get("traits", ())),
        _text(slots.get("deviceType")),
        _text(slots.get("product")),
        _count(slots["perProvider"]) if "perProvider" in slots else None,
        _text(slots.get("label")),
    )


def _card(card: _Object) -> Card:
    return Card(
        one_line(card["id"]),
        one_line(card["model"]),
        fenced=bool(card.get("fenced")),
        held=bool(card.get("held")),
        unhealthy=bool(card.get("unhealthy")),
        unknown=bool(card.get("unknown")),
        in_plugin=bool(card.get("inPlugin")),
        slots=tuple(
            Slots(
                _kind(each, card["id"]),
                _count(each["used"]),
                _count(each["free"]),
                _count(each.get("idle", 0)),
                bool(each.get("liveMigratable")),
                _count(each.get("reserved", 0)),
                _offer(each),
            )
            for each in card.get("slots", ())
        ),
        layouts=tuple(
            Layout(tuple(map(one_line, each["types"])), _count(each["room"]))
            for each in card.get("layouts", ())
        ),
        fenced_by=tuple(map(one_line, card.get("fencedBy", ()))),
        numa_node=_count(card["numaNode"]) if "numaNode" in card else None,
        driver=_text(card.get("driverVersion")),
        firmware=_text(card.get("firmwareVersion")),
    )


def _kind(device: _Object, card: str) -> Kind:
    return Kind(one_line(device["form"]), one_line(card), one_line(device.get("type", "")))


def _unavailable(conditions: Mapping[str, _Object], mobility: _Object) -> str | None:
    def status(name: str) -> object:
        return conditions[name]["status"] if name in conditions else None

    if mobility.get("decommissioned"):
        return "decommissioned"
    if status("Onboarding") == "True" and conditions["Onboarding"].get("reason") != "Aborted":
        return "still onboarding"
    if mobility.get("disabled") or status("HypervisorDisabled") == "True":
        return "disabled"
    return "not Ready" if status("Ready") == "False" else None


def _layout_drift(conditions: Mapping[str, _Object]) -> tuple[str, str] | None:
    found = conditions.get(LAYOUT_APPLIED)
    if found and found["status"] == "False":
        return one_line(found.get("reason", ""), 80), one_line(found.get("message", ""))
    return None


def _free(status: _Object, resource: str, unit: int) -> int | None:
    """Return what is free of a resource. effectiveCapacity is preferred: it includes overcommit."""
    capacities = (status.get(name) or {} for name in ("effectiveCapacity", "capacity"))
    capacity = next((each[resource] for each in capacities if resource in each), None)
    if capacity is None:
        return None
    used = (status.get("allocation") or {}).get(resource, 0)
    return max(0, int((quantity(capacity) - quantity(used)) / unit + 1e-6))


def _count(value: Any) -> int:
    return max(0, int(value))


def _text(value: Any) -> str | None:
    return sys.intern(one_line(value)) if value else None
