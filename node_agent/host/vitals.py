"""Reads a card's health signals from sysfs, without waking it."""

import contextlib
import itertools
import re
import struct
from collections.abc import Iterator
from dataclasses import replace

from node_agent.host.attributes import Attributes, parse_address
from node_agent.host.power import answers_asleep, is_suspended
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model import signals
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress, is_vfio_driver
from node_agent.model.signals import Vitals
from node_agent.policy.catalogue import AMD, INTEL

_SEVERITIES = {signals.CORRECTABLE: "cor", signals.NONFATAL: "nonfatal", signals.FATAL: "fatal"}
_PLACES = ("card", "port", "switch", "slot")
_TOTAL = re.compile(rb"^TOTAL_ERR_\w+[ \t]+([0-9]{1,20})\s*$", re.MULTILINE)
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
"""The valid link widths. A link that is down reads 0, and a card that is off the bus 63 or 255."""

_EXTENDED_CAPABILITIES = 0x100
_SERIAL_NUMBER = 0x0003
_MOST_CAPABILITIES = 64


def read_vitals(attributes: Attributes, address: PciAddress) -> tuple[Health, Vitals]:
    """Return the health that the PCI bus alone suggests at this moment, and the raw signals."""
    path, root = f"{PCI_DEVICES}/{address}", attributes.root
    ports = _ports(attributes, path)
    has_switch = len(ports) > 1
    is_asleep = is_suspended(attributes, path)
    errors = _read_errors(attributes, path, ports)
    vitals = Vitals(errors=errors, is_asleep=is_asleep, has_switch=has_switch)
    if is_asleep and not answers_asleep(attributes, path):
        return Health.UNKNOWN, vitals
    if not (answers := _answers(attributes, path)):
        health = Health.UNKNOWN if answers is None else Health.UNHEALTHY
        return health, replace(vitals, answers=answers)
    return Health.HEALTHY, replace(
        vitals,
        answers=True,
        serial=_serial(root, path),
        link_width=None if is_asleep else _width(root, ports[1] if has_switch else path),
        is_open=is_open(attributes, address),
    )


def is_open(attributes: Attributes, address: PciAddress) -> bool:
    """Whether a process has the device open. vfio-pci keeps it enabled exactly for that long."""
    path = f"{PCI_DEVICES}/{address}"
    driver = attributes.link_name(f"{path}/driver")
    return is_vfio_driver(driver) and bool(attributes.count(f"{path}/enable"))


def _answers(attributes: Attributes, path: str) -> bool | None:
    try:
        ids = attributes.root.read(f"{path}/config", 4)
    except FileNotFoundError:
        return None
    except OSError as error:
        attributes.warn(f"{path}/config", f"cannot be read: {error.strerror}")
        return None
    return None if len(ids) < 4 else ids != b"\xff" * 4


def extended_capabilities(root: Sysroot, path: str) -> Iterator[tuple[int, int]]:
    """Yield the id and the offset of each. Without CAP_SYS_ADMIN, this raises struct.error."""
    offset = _EXTENDED_CAPABILITIES
    for _ in range(_MOST_CAPABILITIES):
        (header,) = struct.unpack("<I", root.read(f"{path}/config", 4, offset))
        yield header & 0xFFFF, offset
        offset = header >> 20 & 0xFFC
        if offset < _EXTENDED_CAPABILITIES or header == 0xFFFFFFFF:
            break


def _serial(root: Sysroot, path: str) -> str | None:
    """Return the PCIe Device Serial Number, if there is one and it may be read."""
    with contextlib.suppress(OSError, struct.error):
        for kind, offset in extended_capabilities(root, path):
            if kind == _SERIAL_NUMBER:
                halves = struct.unpack("<II", root.read(f"{path}/config", 8, offset + 4))
                blank = halves == (0, 0) or 0xFFFFFFFF in halves
                return None if blank else f"{halves[1]:08x}{halves[0]:08x}"
    return None


def _width(root: Sysroot, path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if (width := int(root.read(f"{path}/current_link_width", 16))) in _WIDTHS:
            return width
    return None


def _ports(attributes: Attributes, path: str) -> list[str]:
    """Return the paths of the ports from the GPU up to its slot's.

    That is one port, or three where the card has a switch of its own, as AMD's and Intel's may.
    """
    try:
        above = attributes.root.readlink(path).rstrip("/").split("/")[-2::-1]
    except OSError:
        return []
    ports = [f"{PCI_DEVICES}/{name}" for name in itertools.takewhile(parse_address, above[:3])]
    if len(ports) == 3 and (vendor := attributes.pci_id(f"{path}/vendor")) in (AMD, INTEL):
        switch = {attributes.pci_id(f"{port}/vendor") for port in ports[:2]}
        return ports if switch == {vendor} else ports[:1]
    return ports[:1]


def _read_errors(attributes: Attributes, path: str, ports: list[str]) -> dict[tuple[str, str], int]:
    """Return the AER counters of a card and its ports, by place and severity.

    A card's own counter misses a fatal error, since its link is down by then. A root port's total
    includes it, and is specific to this card if the card is directly on that port.
    """
    places = dict(zip(_PLACES, (path, *ports), strict=False))
    errors: dict[tuple[str, str], int] = {}
    for severity, short in _SEVERITIES.items():
        found = {
            name: _total(attributes, f"{at}/aer_dev_{severity}") for name, at in places.items()
        }
        if ports:
            found["root"] = attributes.count(f"{ports[-1]}/aer_rootport_total_err_{short}")
        errors |= {(place, severity): n for place, n in found.items() if n is not None}
    return errors


def _total(attributes: Attributes, path: str) -> int | None:
    raw = attributes.raw(path)
    if found := _TOTAL.search(raw or b""):
        return int(found[1])
    if raw:
        attributes.warn(path, "is garbled: it has no total")
    return None
