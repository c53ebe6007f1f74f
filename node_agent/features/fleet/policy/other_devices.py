"""Describes the functions that an alias can ask for beside a GPU, such as its audio or its USB."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from node_agent.features.fleet.model import VF, WHOLE
from node_agent.features.fleet.policy.stock import Stock
from node_agent.features.fleet.status_documents import CardMobility, SlotsStatus
from node_agent.model.nova import TYPE_VF
from node_agent.model.pci import PciId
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


@dataclass
class _Counts:
    used: int = 0
    reserved: int = 0
    free: int = 0


def describe(context: AuditContext, stock: Stock) -> list[CardMobility]:
    """Return one entry for each kind of device, as if it were a card."""
    view = context.libvirt
    if view is None:
        return []
    held = {address for guest in view.guests for address in guest.pci_devices}
    booked, closed = stock.taken_of_other_devices()
    counts = defaultdict[_Kind, _Counts](_Counts)
    # An allocation of a pool names no VF, so those that guests hold account for it first.
    for address, match in sorted(context.matches.items(), key=lambda item: item[0] not in held):
        if address in context.cards or not context.has_alias(address):
            continue
        count = counts[_kind(context, match)]
        if address in held or booked[match.card] > 0:  # A build is booked before it has a guest.
            booked[match.card] -= 1
            count.used += 1
        elif closed[match.card] > 0:
            closed[match.card] -= 1
            count.reserved += 1
        else:
            count.free += 1
    return [_as_card(kind, counts[kind]) for kind in list(counts)[:_MOST_KINDS]]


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


def _as_card(kind: _Kind, count: _Counts) -> CardMobility:
    slots = SlotsStatus(
        form=VF if kind.device_type == TYPE_VF else WHOLE,
        used=count.used,
        free=count.free,
        reserved=count.reserved,
        per_provider=1 if count.free > 1 and kind.device_type != TYPE_VF else None,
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
        held=bool(count.used),
        slots=[slots],
    )
