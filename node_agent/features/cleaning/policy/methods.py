"""Which resets a card may get, and in which order."""

from node_agent.features.cleaning.model import (
    BY_BRIDGE,
    KERNELS_CHOICE,
    REMOVE_AND_RESCAN,
    Level,
    Method,
    Wiring,
)
from node_agent.model.errors import Refused
from node_agent.model.pci import PciId
from node_agent.model.text import listed
from node_agent.policy.catalogue import AMD, NVIDIA

_Ranges = tuple[tuple[int, int], ...]

_DEVICE_SPECIFIC = "device_specific"
_STRONGEST_FIRST = (_DEVICE_SPECIFIC, "acpi", "flr", "af_flr", "pm")

# Polaris, Vega 10 and 20, and Navi 10 to 14.
_NEED_VENDOR_RESET: _Ranges = (
    *((0x67C0, 0x67FF), (0x6980, 0x699F), (0x6FDF, 0x6FDF), (0x6860, 0x687F), (0x66A0, 0x66AF)),
    *((0x7310, 0x731F), (0x7340, 0x734F), (0x7360, 0x7362)),
)
_MI300X_AND_MI355X = ("74a1", "74a9", "75a3")
# NVIDIA's RTX PRO cards use the same chips, and have the upper half of each range.
_BLACKWELL_GEFORCE: _Ranges = (
    *((0x2B80, 0x2BAF), (0x2C00, 0x2C2F), (0x2C40, 0x2C6F), (0x2D00, 0x2D2F), (0x2D40, 0x2D6F)),
    *((0x2D80, 0x2DAF), (0x2DC0, 0x2DEF), (0x2F00, 0x2F2F), (0x2F40, 0x2F6F)),
)
_NO_BUS_RESET: _Ranges = ((0x2340, 0x237F),)


def is_among(pci_id: PciId, vendor: str, ranges: _Ranges) -> bool:
    product = int(pci_id.product, 16)
    return pci_id.vendor == vendor and any(low <= product <= high for low, high in ranges)


def for_cleaning(wiring: Wiring) -> list[Method]:
    """Return the methods that touch nothing else, the strongest first, or raise Refused.

    The kernel has a device-specific method only where the usual ones are known to fail.
    """
    found = _resets(wiring)
    found.sort(key=lambda method: (method.name != _DEVICE_SPECIFIC, -method.level))
    return _require(found, wiring)


def for_repair(wiring: Wiring) -> list[Method]:
    """Return a function reset, a bus reset and a removal, as far as it may have each."""
    if not wiring.is_present:
        return [REMOVE_AND_RESCAN]
    strongest = {method.level: method for method in reversed(_resets(wiring))}
    mildest_first = [strongest[level] for level in sorted(strongest)]
    if wiring.can_remove:
        mildest_first.append(REMOVE_AND_RESCAN)
    return _require(mildest_first, wiring)


def why_no_bus_reset(wiring: Wiring) -> str | None:
    if wiring.neighbours:
        return f"It shares its bus with {listed(wiring.neighbours)}"
    if is_among(wiring.id, NVIDIA, _NO_BUS_RESET):
        return "This model does not come back from a bus reset"
    if wiring.siblings:
        return None if wiring.bridge else "It has several functions, and no bridge that can reset"
    return None if "bus" in (wiring.listed or ()) else "The kernel offers no bus reset for it"


def _resets(wiring: Wiring) -> list[Method]:
    if hazard := _hazard(wiring):
        raise Refused("ResetUnsafe", f"{wiring.address} is not reset: {hazard}", "Reboot the host.")
    if wiring.listed == ():
        cause = f"{wiring.address} is not reset: its reset_method is empty, which forbids that"
        raise Refused("ResetUnsafe", cause, "Write `default` to that file, or reboot the host.")
    if is_among(wiring.id, AMD, _NEED_VENDOR_RESET):
        return [Method(_DEVICE_SPECIFIC, Level.FUNCTION)]
    names = [name for name in _STRONGEST_FIRST if name in (wiring.listed or ())]
    barred = "pm" if wiring.id.vendor == AMD and wiring.is_vga else None
    found = [Method(name, Level.FUNCTION) for name in names if name != barred]
    if wiring.listed is None and wiring.has_reset:
        found.append(KERNELS_CHOICE)
    if why_no_bus_reset(wiring) is None:
        found.append(BY_BRIDGE if wiring.siblings else Method("bus", Level.BUS))
    return found


def _hazard(wiring: Wiring) -> str | None:
    if is_among(wiring.id, AMD, _NEED_VENDOR_RESET) and not wiring.has_vendor_reset:
        return "this model does not come back without the vendor-reset module"
    if wiring.id.vendor == AMD and wiring.id.product in _MI300X_AND_MI355X:
        return "this model is reported to stop answering after a reset"
    if is_among(wiring.id, NVIDIA, _BLACKWELL_GEFORCE):
        return "a reset of this model is reported to hang the host"
    return None


def _require(found: list[Method], wiring: Wiring) -> list[Method]:
    if not found:
        cause = f"{wiring.address} has no function reset. {why_no_bus_reset(wiring)}"
        raise Refused("NoResetMethod", cause, "Reboot the host.")
    return found
