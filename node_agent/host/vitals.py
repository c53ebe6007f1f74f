"""Reads a card's health signals from sysfs, without waking it."""

import contextlib
import re
import struct

from node_agent.host.attributes import Attributes
from node_agent.host.power import is_suspended
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model import signals
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress, is_vfio_driver
from node_agent.model.signals import Vitals

_SEVERITIES = {signals.CORRECTABLE: "cor", signals.NONFATAL: "nonfatal", signals.FATAL: "fatal"}
_TOTAL = re.compile(rb"^TOTAL_ERR_\w+[ \t]+([0-9]{1,20})\s*$", re.MULTILINE)
_WIDTHS = (1, 2, 4, 8, 12, 16, 32)
"""The valid link widths. A link that is down reads 0, and a card that is off the bus 63 or 255."""

_EXTENDED_CAPABILITIES = 0x100
_SERIAL_NUMBER = 0x0003
_MOST_CAPABILITIES = 64


def read_vitals(attributes: Attributes, address: PciAddress) -> tuple[Health, Vitals]:
    """Return the health that the PCI bus alone suggests at this moment, and the raw signals."""
    path, root = f"{PCI_DEVICES}/{address}", attributes.root
    port = _port(root, path)
    errors = _read_errors(attributes, path, port)
    if is_suspended(attributes, path):
        # The kernel reads D3hot back from the device, so a device in that state has answered.
        in_d3hot = attributes.raw(f"{path}/power_state") == b"D3hot"
        return Health.UNKNOWN, Vitals(in_d3hot or None, port=port, errors=errors)
    answers = _answers(attributes, path)
    if not answers:
        health = Health.UNKNOWN if answers is None else Health.UNHEALTHY
        return health, Vitals(answers, port=port, errors=errors)
    serial, width = _serial(root, path), _width(root, path)
    return Health.HEALTHY, Vitals(True, serial, width, port, errors, is_open(attributes, address))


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


def _serial(root: Sysroot, path: str) -> str | None:
    """Return the PCIe Device Serial Number, if there is one. Reading it needs CAP_SYS_ADMIN."""
    offset = _EXTENDED_CAPABILITIES
    with contextlib.suppress(OSError, struct.error):
        for _ in range(_MOST_CAPABILITIES):
            (header,) = struct.unpack("<I", root.read(f"{path}/config", 4, offset))
            if header & 0xFFFF == _SERIAL_NUMBER:
                halves = struct.unpack("<II", root.read(f"{path}/config", 8, offset + 4))
                blank = halves == (0, 0) or 0xFFFFFFFF in halves
                return None if blank else f"{halves[1]:08x}{halves[0]:08x}"
            offset = header >> 20 & 0xFFC
            if offset < _EXTENDED_CAPABILITIES or header == 0xFFFFFFFF:
                break
    return None


def _width(root: Sysroot, path: str) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if (width := int(root.read(f"{path}/current_link_width", 16))) in _WIDTHS:
            return width
    return None


def _port(root: Sysroot, path: str) -> PciAddress | None:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return PciAddress.parse(root.readlink(path).rstrip("/").split("/")[-2])
    return None


def _read_errors(
    attributes: Attributes, path: str, port: PciAddress | None
) -> dict[tuple[str, str], int]:
    """Return the AER counters of a card and its port, by place and severity.

    A card's own counter misses a fatal error, since its link is down by then. A root port's total
    includes it, and is specific to this card if the card is directly on that port.
    """
    errors: dict[tuple[str, str], int] = {}
    for severity, short in _SEVERITIES.items():
        found = {signals.CARD: _total(attributes, f"{path}/aer_dev_{severity}")}
        if port:
            above = f"{PCI_DEVICES}/{port}"
            found[signals.PORT] = _total(attributes, f"{above}/aer_dev_{severity}")
            found[signals.ROOT_PORT] = attributes.count(f"{above}/aer_rootport_total_err_{short}")
        errors |= {(place, severity): n for place, n in found.items() if n is not None}
    return errors


def _total(attributes: Attributes, path: str) -> int | None:
    raw = attributes.raw(path)
    if found := _TOTAL.search(raw or b""):
        return int(found[1])
    if raw:
        attributes.warn(path, "is garbled: it has no total")
    return None
