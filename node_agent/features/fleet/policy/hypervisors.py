"""Parses a Hypervisor object into the little that a drain needs of it."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from node_agent.features.fleet.model import (
    Card,
    FleetHost,
    Instance,
    Kind,
    Layout,
    Need,
    Slots,
    Versions,
)
from node_agent.model.hypervisor import LAYOUT_APPLIED
from node_agent.model.text import one_line
from node_agent.model.virt import QEMU

ZONE_LABEL = "topology.kubernetes.io/zone"
UNREADABLE = "unreadable"

_QUANTITY = re.compile(r"\+?([0-9]*\.?[0-9]*)(?:[eE]([+-]?[0-9]{1,2})|([numkMGTPE]|[KMGTPE]i))?")
_FACTORS = {
    **{unit: 1000.0**power for power, unit in enumerate("num kMGTPE", -3)},
    **{f"{unit}i": 1024.0**power for power, unit in enumerate("KMGTPE", 1)},
}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)

_Object = Mapping[str, Any]


class HostParser:
    """A parser of Hypervisor objects. Its hosts share equal cards and versions, to save memory."""

    def __init__(self) -> None:
        self._shared: dict[object, Any] = {}

    def parse(self, document: _Object) -> FleetHost:
        """Parse one object. A malformed one makes only that host unavailable."""
        name = one_line(document["metadata"]["name"], 253)
        try:
            return self._parse(name, document)
        except _MALFORMED:
            return FleetHost(name, unavailable=UNREADABLE)

    def _parse(self, name: str, document: _Object) -> FleetHost:
        status = document.get("status") or {}
        details = status.get("gpu") or {}
        mobility, libvirt = details.get("mobility") or {}, details.get("libvirt") or {}
        backend = libvirt.get("backend") or (status.get("domainCapabilities") or {}).get(
            "hypervisorType"
        )
        versions = Versions(
            _text(libvirt.get("version")),
            _text(libvirt.get("hypervisorVersion")),
            _text(details.get("kernel")),
            _text(mobility.get("novaVersion")),
        )
        cards = tuple(self._share(_card(card)) for card in mobility.get("cards", ()))
        return FleetHost(
            name,
            zone=_text((document["metadata"].get("labels") or {}).get(ZONE_LABEL)),
            backend=QEMU if backend == "kvm" else _text(backend),
            unavailable=_unavailable(document.get("spec") or {}, status, mobility),
            versions=self._share(versions),
            free_vcpus=_free(status, "cpu", 1),
            free_memory_mib=_free(status, "memory", 1 << 20),
            cards=self._share(cards) if "cards" in mobility else None,
            guests_known=mobility.get("guests") is not None,
            layout_drift=self._share(_layout_drift(status)),
        )

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(value, value)


def instances(document: _Object) -> tuple[Instance, ...] | None:
    """Return the host's guests, or None if the object lacks them or is malformed."""
    try:
        return tuple(map(_instance, document["status"]["gpu"]["mobility"]["guests"]))
    except _MALFORMED:
        return None


def quantity(value: object) -> float:
    """Parse a Kubernetes quantity, such as 1500m or 2Gi."""
    found = _QUANTITY.fullmatch(str(value))
    if not found:
        raise ValueError(f"{value!r} is not a quantity")
    return float(f"{found[1]}e{found[2] or 0}") * _FACTORS[found[3] or " "]


def _instance(guest: _Object) -> Instance:
    return Instance(
        one_line(guest["id"]),
        one_line(guest["name"]),
        bool(guest["running"]),
        _count(guest.get("vcpus", 0)),
        _count(guest.get("memoryMiB", 0)),
        needs=tuple(
            Need(_kind(each, each["card"]), one_line(each["model"]), _text(each.get("obstacle")))
            for each in guest.get("needs", ())
        ),
        other_devices=tuple(map(one_line, guest.get("otherDevices", ()))),
        unknown_devices=tuple(map(one_line, guest.get("unknownDevices", ()))),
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
            )
            for each in card.get("slots", ())
        ),
        layouts=tuple(
            Layout(tuple(map(one_line, each["types"])), _count(each["room"]))
            for each in card.get("layouts", ())
        ),
    )


def _kind(device: _Object, card: str) -> Kind:
    return Kind(one_line(device["form"]), one_line(card), one_line(device.get("type", "")))


def _unavailable(spec: _Object, status: _Object, mobility: _Object) -> str | None:
    conditions = {each["type"]: each["status"] for each in status.get("conditions") or ()}
    if spec.get("maintenance"):
        return "in maintenance"
    if conditions.get("Ready") == "False":
        return "not Ready"
    return "decommissioned" if mobility.get("decommissioned") else None


def _layout_drift(status: _Object) -> tuple[str, str] | None:
    for each in status.get("conditions") or ():
        if each["type"] == LAYOUT_APPLIED and each["status"] == "False":
            return one_line(each.get("reason", ""), 80), one_line(each.get("message", ""))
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
