"""Reads each card's driver version, firmware, UUID and physical slot."""

import time
from collections.abc import Iterable
from dataclasses import replace

from node_agent.host import nvidia, timeouts
from node_agent.host.attributes import Attributes
from node_agent.host.sysroot import PCI_DEVICES, Sysroot
from node_agent.model.gpu import Gpu, Nameplate
from node_agent.model.pci import PciAddress, is_passthrough_driver

MODULES = "sys/module"
SLOTS = "sys/bus/pci/slots"
AMD_FIRMWARE = "vbios_version"

_TRUSTED_SECONDS = 600.0
_RETRY_SECONDS = 30.0


class Nameplates:
    """A reader that asks a driver seldom, since that takes its locks and can be slow."""

    def __init__(self, root: Sysroot) -> None:
        self._root = root
        self._known: dict[PciAddress, tuple[object, float, Nameplate]] = {}

    def read(self, gpus: Iterable[Gpu]) -> dict[PciAddress, Nameplate]:
        attributes, now = Attributes(self._root), time.monotonic()
        found: dict[PciAddress, tuple[object, float, Nameplate]] = {}
        versions: dict[str | None, str | None] = {None: None}
        slots: dict[str, str] | None = None
        for gpu in gpus:
            driver = None if is_passthrough_driver(gpu.driver) else gpu.driver
            if driver not in versions:
                versions[driver] = attributes.line(f"{MODULES}/{driver}/version")
            key = gpu.id, gpu.upstream, driver, versions[driver]
            was, until, plate = self._known.get(gpu.address, (None, 0.0, Nameplate()))
            if key != was or now >= until:
                slots = read_slots(attributes) if slots is None else slots
                plate = self._ask_driver(gpu, plate if key == was else Nameplate())
                plate = replace(plate, driver_version=versions[driver], slot=_slot_of(gpu, slots))
                is_whole = plate.firmware or driver not in ("nvidia", "amdgpu")
                until = now + (_TRUSTED_SECONDS if is_whole else _RETRY_SECONDS)
            found[gpu.address] = key, until, plate
        self._known = found
        return {address: plate for address, (_, _, plate) in found.items()}

    def _ask_driver(self, gpu: Gpu, last: Nameplate) -> Nameplate:
        """Keep the last answer of a card that is asleep or dead. Asking could wake it, or hang."""
        uuid = firmware = None
        if gpu.vitals.answers is False or gpu.vitals.is_asleep:
            return last
        if gpu.driver == "nvidia":
            uuid, firmware = nvidia.uuid_and_firmware(self._root, gpu.address)
        elif gpu.driver == "amdgpu":
            path = f"{PCI_DEVICES}/{gpu.address}/{AMD_FIRMWARE}"
            try:
                key = self._root.origin, path
                firmware = timeouts.read(key, lambda: Attributes(self._root).line(path))
            except TimeoutError:
                return last
        return replace(last, uuid=uuid or last.uuid, firmware=firmware or last.firmware)


def read_slots(attributes: Attributes) -> dict[str, str]:
    """Return each slot's name by its address, which is a domain, a bus and perhaps a device."""
    names = sorted(attributes.names(SLOTS), reverse=True)
    found = ((attributes.line(f"{SLOTS}/{name}/address"), name) for name in names)
    return {address: name for address, name in found if address and name.isprintable()}


def _slot_of(gpu: Gpu, slots: dict[str, str]) -> str | None:
    """Return the nearest slot at or above the card. A card's own switch has slots of no use."""
    devices = [str(gpu.address), *reversed(gpu.upstream[1:])]
    for device in devices[2:] if gpu.vitals.has_switch else devices:
        without_function = device.partition(".")[0]
        if name := slots.get(without_function) or slots.get(without_function.rpartition(":")[0]):
            return name
    return None
