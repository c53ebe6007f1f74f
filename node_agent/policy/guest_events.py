"""Tells which cards are to be read again after libvirt has reported a change."""

from collections.abc import Mapping
from typing import TypeVar

from node_agent.model.pci import PciAddress
from node_agent.model.virt import LibvirtView

K = TypeVar("K")
T = TypeVar("T")


def changed_functions(old: LibvirtView | None, new: LibvirtView | None) -> set[PciAddress] | None:
    """Return the functions of each guest and node device that differs, or None if they are unknown.

    The kernel announces neither that a guest has opened a card, nor a vendor VFIO type set for it.
    """
    if old is None or new is None:
        return set() if old is new else None
    guests = _differing({g.id: g for g in old.guests}, {g.id: g for g in new.guests})
    mdevs = _differing({m.uuid: m for m in old.mdevs}, {m.uuid: m for m in new.mdevs})
    devices = _differing(
        {device.address: device for device in old.pci_devices or ()},
        {device.address: device for device in new.pci_devices or ()},
    )
    uuids = {mdev.uuid for mdev in mdevs}.union(*(guest.mdevs for guest in guests))
    parents = [mdev for mdev in (*old.mdevs, *new.mdevs) if mdev.uuid in uuids and mdev.parent]
    if uuids - {mdev.uuid for mdev in parents}:
        return None
    functions = {device.address for device in devices}
    functions.update(mdev.parent for mdev in parents if mdev.parent)
    return functions.union(*(guest.pci_devices for guest in guests))


def _differing(old: Mapping[K, T], new: Mapping[K, T]) -> list[T]:
    """Return both the old and the new value of each key at which the two differ."""
    keys = [key for key in {*old, *new} if old.get(key) != new.get(key)]
    return [values[key] for key in keys for values in (old, new) if key in values]
