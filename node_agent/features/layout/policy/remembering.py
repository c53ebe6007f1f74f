"""Works out what to remember of each card, and which layout fences to set or lift."""

from collections.abc import Iterable
from dataclasses import replace

from node_agent.features.layout.model import (
    FENCE_SOURCE,
    Card,
    CardRecord,
    Record,
    State,
    vgpus_on,
)
from node_agent.features.layout.policy import vgpu_types
from node_agent.features.layout.policy.outlook import Outlook
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot


def with_types(card: Card, ask_driver: bool = False) -> CardRecord:
    """Return the card's record with the types and MIG profiles that it shows now."""
    gpu, record = card.gpu, card.record
    listed = card.driver.kinds if ask_driver else ()
    state = card.driver.mig if ask_driver else None
    is_empty_listing = bool(gpu.vgpu_types) and not vgpus_on(gpu)
    return replace(
        record,
        kinds=tuple(vgpu_types.merge(listed or record.kinds, vgpu_types.shown_by(gpu))),
        knows_all_kinds=bool(record.knows_all_kinds or listed or is_empty_listing),
        profiles=(state and state.profiles) or record.profiles,
    )


def after_look(record: Record, outlooks: Iterable[Outlook], label: str | None) -> Record:
    """Return the record with what these outlooks show."""
    cards = {each.card.gpu.address: _seen(each) for each in outlooks if each.wanted}
    return Record(label, {**record.cards, **cards})


def _seen(outlook: Outlook) -> CardRecord:
    card, present = outlook.card, vgpus_on(outlook.card.gpu)
    record = with_types(card)
    if outlook.state is State.APPLIED:
        return replace(
            record, shape=outlook.wanted, vgpus=tuple(present), touched=False, failure=None
        )
    # What a reboot has taken away must not be forgotten before it is back.
    vgpus = {each.uuid or each.function: each for each in (*record.vgpus, *present)}
    return replace(record, vgpus=tuple(vgpus.values()))


def fence_changes(
    outlooks: Iterable[Outlook], name: str, record: Record, snapshot: Snapshot
) -> dict[PciAddress, str | None]:
    """Return the reason for each fence to set, and None for each to lift."""
    changes: dict[PciAddress, str | None] = {}
    for each in outlooks:
        address, known = each.card.gpu.address, each.card.record
        fence = snapshot.health.gpus[address].fence
        is_fenced = bool(fence and FENCE_SOURCE in fence.sources)
        if each.needs_fence and not is_fenced:
            changes[address] = f"The layout {name} is to make it {each.wanted}."
        # A card that was left half changed stays fenced, whatever the layout says now.
        is_intact = address in record.cards and not known.touched and not each.is_in_doubt
        if is_fenced and (each.state is State.APPLIED or (is_intact and not each.needs_fence)):
            changes[address] = None
    return changes
