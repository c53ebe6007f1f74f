"""Decides which order of `reslice` holds for a card, and tells the fleet what its cards can be."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from node_agent.features.layout.model import CannotFit, Card, Layout, Shape, State
from node_agent.features.layout.policy import vgpu_types
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.model.order import LAPSES_AFTER, PASSTHROUGH, Order
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import timestamp
from node_agent.policy.catalogue import NVIDIA
from node_agent.status import Reshapable, ReshapableCard, VgpuChoice

_MOST_TYPES = 64


def with_order(card: Card, layout: Layout, snapshot: Snapshot, now: float) -> Card:
    """Return the card with the order that holds for it, and a record that says so."""
    record = card.record
    taken = record.order
    if layout.is_stand_in:
        return card
    if layout.orders is None:
        return replace(card, order=taken)
    asked = next((order for order in layout.orders if order.card == card.tag), None)
    if asked is None:
        return replace(card, record=replace(record, order=None, declined=None))
    if asked == taken or asked.time == record.declined:
        return replace(card, order=taken)
    is_held = any(holding.card == card.gpu.address for holding in snapshot.usage.holdings)
    if is_held or now - asked.time > LAPSES_AFTER:
        return replace(card, order=taken, record=replace(record, declined=asked.time))
    return replace(card, order=asked)


def shape_of(order: Order) -> Shape:
    return Shape(passthrough=True) if order.type == PASSTHROUGH else Shape(vgpus={order.type: None})


def sentence(order: Order) -> str:
    return f"{order.by} has ordered {order.type} for it by `reslice`, at {timestamp(order.time)}."


def reshapable(plans: Sequence[CardPlan], snapshot: Snapshot) -> Reshapable:
    """Describe the cards that the layout manages. Another card is not the agent's to change."""
    cards = []
    types: dict[tuple[str, str], VgpuChoice] = {}
    for plan in plans:
        card = plan.card
        if not (plan.wanted and card.tag) or snapshot.usage.cards[plan.address].plugin:
            continue
        choices = list(_choices(card))
        types |= {(choice.model, choice.id): choice for choice in choices}
        has_manager = card.gpu.id.vendor == NVIDIA and snapshot.host.hardware.has_vgpu_manager
        others = [member for member in card.gpu.group_members if not member.is_bridge]
        is_alone = all(member.address.shares_slot(plan.address) for member in others)
        times = (card.order.time if card.order else None, card.record.declined)
        changed_at = card.record.changed_at
        cards.append(
            ReshapableCard(
                str(plan.address),
                card.tag,
                can_share=bool(card.host_driver and (choices or has_manager)),
                can_pass_through=card.gpu.iommu_group is not None and is_alone,
                becoming=_becoming(plan),
                changed_at=None if changed_at is None else int(changed_at),
                answered=max(filter(None, times), default=None),
            )
        )
    return Reshapable(cards, list(types.values())[:_MOST_TYPES])


def _choices(card: Card) -> Iterator[VgpuChoice]:
    gpu = card.gpu
    kinds = vgpu_types.merge(card.record.kinds, vgpu_types.shown_by(gpu))
    parents = None if gpu.physical.mdev_available else len(gpu.vfs) or None
    for kind in (kind for kind in kinds if kind.label != kind.id):
        want = vgpu_types.Want(kind.short_name, None, kind)
        count = kind.limit
        # The card's memory is known only from a whole list of its types.
        if not (count or want.mig_profile) and card.record.knows_all_kinds:
            with contextlib.suppress(CannotFit):
                count = vgpu_types.time_sliced_counts([want], kinds, parents)[0].count
        yield VgpuChoice(f"{gpu.vendor} {gpu.model}", kind.number, kind.short_name, count)


def _becoming(plan: CardPlan) -> str | None:
    is_under_way = plan.state in (State.DRIFTED, State.WAITING) and not plan.is_held
    if not (is_under_way and plan.wanted):
        return None
    if plan.wanted.passthrough:
        return PASSTHROUGH
    counts = plan.wanted.vgpus or {}
    return next(iter(counts)) if list(counts.values()) == [None] else None
