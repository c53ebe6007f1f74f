"""What the core's own sources say about who holds the GPUs: libvirt, Placement and sysfs."""

from collections.abc import Iterable, Iterator, Mapping

from node_agent.model.errors import Refused, Unreachable
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider, ProviderTree, TreeReading
from node_agent.model.snapshot import VGPU, Snapshot
from node_agent.model.text import one_line
from node_agent.model.usage import (
    Contribution,
    Holder,
    HolderKind,
    Holding,
    Obstacle,
    Topic,
    Unknown,
)
from node_agent.model.virt import Guest, LibvirtReading, LibvirtStatus
from node_agent.policy import providers
from node_agent.policy.providers import Device

_MAX_FUNCTIONS = 256


def guests(snapshot: Snapshot) -> Contribution:
    """Return the devices of the guests, whether they run or are shut off."""
    host, view = snapshot.host, snapshot.host.libvirt.view
    # A guest's mdev may be only defined or only remembered, and so be absent from sysfs.
    mdevs = {m.uuid: (m.parent, m.type) for gpu in snapshot.gpus for m in gpu.mdevs}
    mdevs |= {m.uuid: (m.parent, m.type) for m in host.defined_mdevs if m.type}
    mdevs |= {m.uuid: (m.parent, m.type) for m in (view.mdevs if view else ()) if m.parent}
    mdevs |= {m.uuid: (m.parent, m.type) for gpu in host.gpus for m in gpu.mdevs}
    in_groups = {member.address for gpu in host.gpus for member in gpu.group_members}
    holdings = []
    for guest in view.guests if view else ():
        holder = Holder(HolderKind.GUEST, guest.id, guest.name, guest.running)
        for function in sorted(guest.pci_devices):
            card, is_vf = _locate(snapshot, function)
            if card or function in in_groups:
                holdings.append(Holding(holder, card, not is_vf, function))
        parents = _parents_by_allocation(snapshot, guest, mdevs)
        for uuid in sorted(guest.mdevs):
            parent, kind = mdevs.get(uuid, (None, None))
            parent = parents.get(uuid, parent)
            card = _locate(snapshot, parent)[0] if parent else None
            holdings.append(Holding(holder, card, False, parent, uuid, kind))
    return Contribution(tuple(holdings), _unknown_guests(host.libvirt))


def allocations(snapshot: Snapshot, reading: TreeReading | None) -> Contribution:
    """Return the allocations. A guest that is being built or is migrating in has only these."""
    if reading is None:
        return Contribution()
    tree, holdings = reading.tree, list[Holding]()
    types = {offer.function: offer.mdev_type for offer in snapshot.offering.offers}
    with_vfs = {gpu.address for gpu in snapshot.host.gpus if gpu.vfs}
    allocated = tree.allocations if tree else {}
    for child, device, card in gpu_providers(snapshot, tree) if tree else ():
        for consumer, amount in sorted(allocated.get(child.uuid, {}).items()):
            holder = Holder(HolderKind.ALLOCATION, consumer, one_line(consumer), running=False)
            # Nova pools a card's VFs on one provider, which is named after the card.
            holding = Holding(holder, card, whole=card not in with_vfs)
            if device.is_mdev_parent:
                kind = types.get(device.function) or VGPU
                holding = Holding(holder, card, False, device.function, mdev_type=kind)
            holdings += [holding] * min(amount, _MAX_FUNCTIONS)
    unknown = None
    if error := reading.error:
        cause = f"The allocations are unknown. {error}"
        unknown = Unknown(
            Topic.ALLOCATIONS, Obstacle(error.reason, cause, "", type(error)), bool(tree)
        )
    return Contribution(tuple(holdings), unknown)


def processes(cards: Iterable[PciAddress]) -> tuple[Holding, ...]:
    """Return a holding for each of these cards, which some process has open through VFIO."""
    return tuple(Holding(Holder(HolderKind.PROCESS), card) for card in sorted(cards))


def gpu_providers(
    snapshot: Snapshot, tree: ProviderTree
) -> Iterator[tuple[Provider, Device, PciAddress]]:
    """Yield (provider, device, card) for each provider of a GPU, even one that is forgotten."""
    for child, device in _device_providers(tree):
        if card := _gpu_of(snapshot, child, device):
            yield child, device, card


def other_pci_providers(
    snapshot: Snapshot, tree: ProviderTree
) -> Iterator[tuple[Provider, PciAddress]]:
    """Yield (provider, function) for each PCI provider that is no GPU's, such as its audio's."""
    for child, device in _device_providers(tree):
        if not (device.is_mdev_parent or _gpu_of(snapshot, child, device)):
            yield child, device.function


def _device_providers(tree: ProviderTree) -> Iterator[tuple[Provider, Device]]:
    for child in tree.children:
        if tree.root and (device := providers.device_of(tree.root.name, child.name)):
            yield child, device


def _gpu_of(snapshot: Snapshot, provider: Provider, device: Device) -> PciAddress | None:
    card, is_vf = _locate(snapshot, device.function)
    if card and (is_vf or card == device.function):
        return card
    is_gone = device.function not in snapshot.host.hardware.addresses
    return device.function if is_gone or providers.is_own(provider) else None


def _parents_by_allocation(
    snapshot: Snapshot, guest: Guest, known: Mapping[str, tuple[PciAddress | None, str | None]]
) -> dict[str, PciAddress]:
    """Return the parents of the guest's absent mdevs that only its allocations tell."""
    tree = snapshot.placement.tree if snapshot.placement else None
    running = {mdev.uuid for gpu in snapshot.host.gpus for mdev in gpu.mdevs} if guest.mdevs else ()
    if tree is None or guest.mdevs.issubset(running):
        return {}
    booked = [
        device.function
        for child, device, _ in gpu_providers(snapshot, tree)
        if device.is_mdev_parent
        for _ in range(min(tree.allocations.get(child.uuid, {}).get(guest.id, 0), _MAX_FUNCTIONS))
    ]
    unexplained = []
    for uuid in sorted(guest.mdevs):
        parent = known.get(uuid, (None, None))[0]
        if parent and parent in booked:
            booked.remove(parent)
        elif uuid not in running:
            unexplained.append(uuid)
    return dict(zip(unexplained, booked, strict=False))


def _locate(snapshot: Snapshot, function: PciAddress) -> tuple[PciAddress | None, bool]:
    """Return the card that has or had this function, and whether the function is a VF."""
    if seen := snapshot.card_of(function):
        return seen.address, function != seen.address
    gpus = snapshot.host.gpus
    parent = next((gpu for gpu in gpus if gpu.could_have_vf(function)), None)
    if parent and function not in snapshot.host.hardware.addresses:
        return parent.address, True
    siblings = (gpu.address for gpu in snapshot.gpus if gpu.address.shares_slot(function))
    return next(siblings, None), False


def _unknown_guests(libvirt: LibvirtReading) -> Unknown | None:
    if libvirt.is_current or libvirt.absent or libvirt.status is LibvirtStatus.NOT_STARTED:
        return None
    reason = Topic.GUESTS.value
    if libvirt.problem is None:
        cause = "libvirt is not read under a sysroot, so the guests are unknown"
        return Unknown(Topic.GUESTS, Obstacle(reason, cause, "Set [libvirt] uri."), excused=True)
    kind = Unreachable if libvirt.status is LibvirtStatus.UNREACHABLE else Refused
    remedy = "On a host without libvirt, set [libvirt] enabled = false."
    return Unknown(
        Topic.GUESTS, Obstacle(reason, libvirt.problem, remedy, kind), bool(libvirt.view)
    )
