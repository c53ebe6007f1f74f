"""Describes the functions that an alias can ask for beside a GPU, such as its audio or its USB."""

from collections import Counter
from typing import NamedTuple

from node_agent.features.fleet.model import VF, WHOLE
from node_agent.features.fleet.status_documents import CardMobility, SlotsStatus
from node_agent.model.nova import TYPE_VF
from node_agent.model.pci import PciAddress, PciId
from node_agent.policy import holders
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.matching import Match

_MOST_KINDS = 64


class _Kind(NamedTuple):
    id: PciId
    numa_node: int | None
    device_type: str
    resource_class: str | None
    traits: frozenset[str]
    live_migratable: bool | None


def describe(context: AuditContext) -> list[CardMobility]:
    """Return one entry for each kind of device, as if it were a card."""
    view = context.libvirt
    if view is None:
        return []
    held = {address for guest in view.guests for address in guest.pci_devices}
    booked = _booked(context)
    totals, used = Counter[_Kind](), Counter[_Kind]()
    # An allocation of a pool names no VF, so those that guests hold account for it first.
    for address, match in sorted(context.matches.items(), key=lambda item: item[0] not in held):
        if address not in context.cards and context.has_alias(address):
            kind = _kind(context, match)
            totals[kind] += 1
            used[kind] += address in held or booked[match.card] > 0
            booked[match.card] -= 1
    kinds = list(totals)[:_MOST_KINDS]
    return [_as_card(kind, used[kind], totals[kind] - used[kind]) for kind in kinds]


def _booked(context: AuditContext) -> Counter[PciAddress]:
    """Return what is allocated of each device. A build has its allocation before its guest."""
    reading = context.snapshot.placement
    booked = Counter[PciAddress]()
    if tree := reading.tree if reading else None:
        for provider, function in holders.other_pci_providers(context.snapshot, tree):
            booked[function] += sum(tree.allocations.get(provider.uuid, {}).values())
    return booked


def _kind(context: AuditContext, match: Match) -> _Kind:
    address = match.function.address
    card = next((gpu for gpu in context.gpus if gpu.address.shares_slot(address)), None)
    return _Kind(
        match.function.id,
        card.numa_node if card else None,
        match.device_type,
        match.resource_class if context.config.report_in_placement else None,
        match.traits,
        match.spec.live_migratable,
    )


def _as_card(kind: _Kind, used: int, free: int) -> CardMobility:
    slots = SlotsStatus(
        form=VF if kind.device_type == TYPE_VF else WHOLE,
        used=used,
        free=free,
        per_provider=1 if free > 1 and kind.device_type != TYPE_VF else None,
        resource_class=kind.resource_class,
        traits=sorted(kind.traits),
        live_migratable=kind.live_migratable is True,
        tagged_not_live=kind.live_migratable is False,
        device_type=kind.device_type,
    )
    return CardMobility(
        id=str(kind.id),
        model=f"device {kind.id}",
        numa_node=kind.numa_node,
        held=bool(used),
        slots=[slots],
    )
