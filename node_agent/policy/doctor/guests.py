"""Checks that libvirt's guests and node devices agree with the machine."""

from collections.abc import Iterator, Mapping

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Function, Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.provider import NOT_READ_YET
from node_agent.model.text import counted, listed
from node_agent.model.virt import Guest, LibvirtView, PciNodeDevice
from node_agent.policy import memo
from node_agent.policy.doctor.context import AuditContext

_REFRESH = "Restart libvirt's node device daemon, and then nova-compute, which caches the list."


def check(context: AuditContext) -> Iterator[Finding]:
    view = context.libvirt
    if view is None:
        cause = context.host.libvirt.problem or "libvirt is not read under a sysroot."
        message = f"Guests, allocations and node devices were not checked. {cause}"
        yield Finding(Code.LIBVIRT_NOT_CHECKED, None, message, "Set or check [libvirt] uri.")
        return
    for guest in view.guests:
        yield from _devices(context, guest)
        yield from _mdevs(context, guest)
    if view.pci_devices is None:
        message = "libvirt gives no node devices, so they were not compared with sysfs."
        yield Finding(Code.LIBVIRT_NOT_CHECKED, None, message, "Start its node device driver.")
    else:
        yield from _node_devices(context, view)


def _devices(context: AuditContext, guest: Guest) -> Iterator[Finding]:
    for address in sorted(guest.pci_devices):
        if address not in context.host.hardware.addresses:
            yield Finding(
                Code.GUEST_DEVICE_MISSING,
                context.card_at(address),
                f"The guest {guest} holds {address}, which is gone.",
                "Bring the device back, or move the guest by cold migration.",
            )
        elif _lacks_spec(context, address):
            yield Finding(
                Code.GUEST_DEVICE_UNMATCHED,
                context.card_at(address),
                f"The guest {guest} holds {address}, which no device_spec matches.",
                "If Nova gave it out, put its device_spec back until the guest has left."
                + ("" if _owners_are_known(context) else " If Cyborg did, add none."),
            )


def _lacks_spec(context: AuditContext, address: PciAddress) -> bool:
    reading = context.snapshot.placement
    if not context.config_is_whole or (reading and reading.error is NOT_READ_YET):
        return False
    is_unmatched = address in context.cards and address not in context.matches
    return is_unmatched and not context.is_cyborgs(context.card_at(address))


def _owners_are_known(context: AuditContext) -> bool:
    """Only Placement tells whether a card is Cyborg's."""
    return bool(context.snapshot.placement and context.snapshot.placement.tree)


def _mdevs(context: AuditContext, guest: Guest) -> Iterator[Finding]:
    active = {mdev.uuid for gpu in context.gpus for mdev in gpu.mdevs}
    defined = context.defined_mdevs
    remembered = {mdev.uuid: mdev.parent for gpu in context.snapshot.gpus for mdev in gpu.mdevs}
    for uuid in sorted(guest.mdevs - active):
        parent = defined.get(uuid) or remembered.get(uuid)
        # libvirt does not start a defined mdev for its guest.
        remedy = f"Start it with mdevctl start -u {uuid}."
        if uuid not in defined:
            remedy = (
                f"Create it again with mdevctl start -u {uuid} -p PARENT -t TYPE, on the parent "
                "that the guest's allocation names."
            )
        on_other_device = uuid in defined and not (parent and context.card_at(parent))
        if not on_other_device:
            yield Finding(
                Code.GUEST_MDEV_MISSING,
                context.card_at(parent) if parent else None,
                f"The guest {guest} holds the mdev {uuid}, which is not running.",
                remedy,
            )


def _node_devices(context: AuditContext, view: LibvirtView) -> Iterator[Finding]:
    devices, mdevs = _listed(view)
    for gpu in context.gpus:
        if finding := _differences(gpu, devices, mdevs):
            yield finding
    if gone := sorted(frozenset(devices) - context.host.hardware.addresses):
        message = f"libvirt still lists {listed(gone)}, which sysfs does not have."
        yield Finding(Code.LIBVIRT_DIFFERS, context.card_at(gone[0]), message, _REFRESH)


@memo.per_host
def _listed(view: LibvirtView) -> tuple[Mapping[PciAddress, PciNodeDevice], frozenset[str]]:
    """Return libvirt's PCI devices by address, and the UUIDs of its mdevs."""
    devices = {device.address: device for device in view.pci_devices or ()}
    return devices, frozenset(mdev.uuid for mdev in view.mdevs)


@memo.per_card
def _differences(
    gpu: Gpu, devices: Mapping[PciAddress, PciNodeDevice], mdevs: frozenset[str]
) -> Finding | None:
    differences = [
        f"{function.address} {difference}"
        for function in gpu.functions
        if (difference := _difference(gpu, function, devices.get(function.address)))
    ]
    differences += (f"the mdev {m.uuid} is absent" for m in gpu.mdevs if m.uuid not in mdevs)
    if not (differences and gpu.complete):
        return None
    message = (
        f"libvirt, which Nova asks, differs from sysfs in "
        f"{counted(len(differences), 'node device')}: {listed(differences)}."
    )
    return Finding(Code.LIBVIRT_DIFFERS, gpu.address, message, _REFRESH)


def _difference(gpu: Gpu, function: Function, device: PciNodeDevice | None) -> str | None:
    if device is None:
        return "is absent"
    if (device.id.vendor, device.id.product) != (gpu.id.vendor, function.product_id):
        return f"has the id {device.id}"
    if device.mdev_available.keys() != function.mdev_available.keys():
        return f"has {len(device.mdev_available)} mdev types, not {len(function.mdev_available)}"
    if device.iommu_group not in (None, function.iommu_group):
        return f"is in IOMMU group {device.iommu_group}"
    if gpu.numa_node is not None and device.numa_node not in (None, gpu.numa_node):
        return f"is on NUMA node {device.numa_node}"
    return None
