"""Works out what to remember of each card, and which waiting cards to fence or release."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from node_agent.features.layout.model import (
    Card,
    CardRecord,
    FormerOffer,
    Layout,
    Record,
    State,
    vgpus_on,
)
from node_agent.features.layout.policy import vgpu_types
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.model.history import REASON_LIMIT
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line

_AWAITS_NOVA = "It has a new shape, and waits for Nova to offer that."


def with_types(card: Card, ask_driver: bool = False) -> CardRecord:
    """Return the card's record with the types and MIG profiles that it shows now."""
    gpu = card.gpu
    record = card.record
    drivers_kinds = card.driver.kinds if ask_driver else ()
    mig = card.driver.mig if ask_driver else None
    # A vendor VFIO card lists all its types only while it carries none.
    shows_all = bool(gpu.vgpu_types) and not vgpus_on(gpu)
    return replace(
        record,
        kinds=tuple(vgpu_types.merge(drivers_kinds or record.kinds, vgpu_types.shown_by(gpu))),
        knows_all_kinds=bool(record.knows_all_kinds or drivers_kinds or shows_all),
        profiles=mig.profiles if mig and mig.profiles else record.profiles,
    )


def record_plans(
    record: Record, plans: Iterable[CardPlan], layout: Layout, label: str | None
) -> Record:
    """Return the record with what these plans show, also of the cards that no entry picks."""
    cards = dict(record.cards)
    for plan in plans:
        seen = _seen(plan, layout)
        is_news = plan.wanted or plan.address in cards or seen.vgpus or seen.vfs
        if is_news and not plan.is_busy:
            cards[plan.address] = seen
    return Record(label, cards)


def _seen(plan: CardPlan, layout: Layout) -> CardRecord:
    card = plan.card
    present = vgpus_on(card.gpu)
    record = replace(with_types(card), vfs=len(card.gpu.vfs) or card.record.vfs)
    if not (plan.nova_lag or card.is_half_changed):
        record = replace(record, awaits_nova=None)
    elif plan.nova_lag and record.awaits_nova is None:
        record = replace(record, awaits_nova=FormerOffer())
    if plan.has_shape:
        return replace(record, shape=plan.wanted, vgpus=tuple(present), order=card.order)
    # What a reboot has taken away must not be forgotten before it is back.
    earlier = record.vgpus
    if plan.state is State.UNMANAGED and present:  # Nova makes new mdevs without end.
        earlier = tuple(vgpu for vgpu in earlier if vgpu in card.held or vgpu.uuid is None)
    if plan.state is State.UNMANAGED and not layout.is_stand_in:
        record = replace(record, shape=None)
    vgpus = {vgpu.uuid or vgpu.function: vgpu for vgpu in (*earlier, *present)}
    return replace(record, vgpus=tuple(vgpus.values()))


def fence_changes(
    plans: Iterable[CardPlan], name: str, fenced: Mapping[PciAddress, str]
) -> dict[PciAddress, str | None]:
    """Return the reason for each card to fence, and None for each to release.

    A card is fenced until it is empty, and after its change until Nova has followed. `fenced` has
    the reasons of those that are. One that is being changed has its task's fence as well.
    """
    changes: dict[PciAddress, str | None] = {}
    for plan in plans:
        still_waits = plan.must_empty or plan.is_in_doubt or plan.steps
        if plan.must_empty and plan.address not in fenced:
            changes[plan.address] = f"The layout {name} is to make it {plan.wanted}."
        elif plan.nova_lag and not plan.must_empty:
            has_failed = plan.has_shape and plan.state is State.FAILED
            reason = one_line(plan.message, REASON_LIMIT) if has_failed else _AWAITS_NOVA
            if fenced.get(plan.address) != reason:
                changes[plan.address] = reason
        elif plan.address in fenced and not still_waits:
            changes[plan.address] = None
    return changes
