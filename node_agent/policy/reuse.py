"""Keeps each card's record of use, so that no card goes from one tenant to the next uncleaned.

Three things make a card dirty: a tenant is seen on it; Nova has reserved it for one-time use; or
its provider has changed in a way that an allocation, which nobody saw, would explain.
"""

from collections.abc import Collection
from dataclasses import replace

from node_agent.model.health import BY_CLEANING
from node_agent.model.history import REASON_LIMIT, Card, FenceRequest, History
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.usage import HolderKind, Topic
from node_agent.model.use import ProviderMark, Stage, Use
from node_agent.policy import holders
from node_agent.policy.nova.matching import ONE_TIME_USE

_GUESTS_KEPT = 4
_TENANTS = (HolderKind.GUEST, HolderKind.POD)


def pci_providers(snapshot: Snapshot) -> dict[PciAddress, Provider]:
    """Return the provider through which each card is given out as a PCI device."""
    tree = snapshot.placement.tree if snapshot.placement else None
    return {
        card: child
        for child, device, card in (holders.gpu_providers(snapshot, tree) if tree else ())
        if child.inventories and not device.is_mdev_parent
    }


def is_spent(provider: Provider) -> bool:
    """Whether it is for one-time use and fully reserved, which is how Nova marks a used card."""
    is_full = all(each.reserved >= each.total for each in provider.inventories.values())
    return ONE_TIME_USE in provider.traits and bool(provider.inventories) and is_full


def may_release(use: Use, provider: Provider) -> bool:
    """Whether the provider is reserved for a use that is over, and unchanged since the cleaning."""
    mark = use.idle_as
    is_same = mark is not None and (mark.uuid, mark.generation) == _version(provider)
    return not use.is_dirty and is_same and is_spent(provider)


def awaiting(snapshot: Snapshot) -> dict[PciAddress, Use]:
    """Return the cards that lack only a cleaning, by the record or by what Placement shows."""
    found = {card: use for card, use in snapshot.uses.items() if use.awaits_cleaning}
    held = {e.card for e in snapshot.usage.holdings if e.holder.kind is not HolderKind.PROCESS}
    for card, provider in pci_providers(snapshot).items():
        use, known = snapshot.uses.get(card, Use()), snapshot.usage.cards.get(card)
        is_idle = known and not known.fences and card not in held
        if is_idle and is_spent(provider) and not (_is_newer(use, provider) or use.is_vouched_for):
            found.setdefault(card, Use(Stage.WAITING))
    return found


def follow(history: History, snapshot: Snapshot, reserved: Collection[str], now: float) -> History:
    """Return the history with each card's use, and its cleaning fence, as the snapshot shows them.

    `reserved` are the providers whose reservation is the agent's own.
    """
    if not (snapshot.usage.cleaner or history.uses):
        return history
    providers = pci_providers(snapshot)

    def followed(card: Card) -> Card:
        use, provider = card.use or Use(), providers.get(card.address)
        if use.is_dirty:
            return with_use(card, _with_stage(use, card.address, provider, snapshot, now))
        if not snapshot.usage.is_cleaned(card.address):
            return card if _is_still_needed(use, provider, snapshot) else with_use(card, None)
        held = _with_stage(use, card.address, provider, snapshot, now)
        if not held.awaits_cleaning or (provider and _may_have_been_used(use, provider, reserved)):
            return with_use(card, replace(held, boot=snapshot.host.signals.boot))
        if provider and not _is_newer(use, provider):
            use = Use(idle_as=ProviderMark.of(provider))
        return with_use(card, use)

    return replace(history, cards=tuple(map(followed, history.cards)))


def with_use(card: Card, use: Use | None) -> Card:
    """Return the card with this record, and fenced if it has no tenant and is not clean."""
    fence = None
    if use and use.awaits_cleaning:
        start = "Its cleaning has failed" if use.stage is Stage.FAILED else "It waits to be cleaned"
        reason = one_line(f"{start}: {use.note}" if use.note else start, REASON_LIMIT)
        fence = FenceRequest(reason.rstrip("."), use.since)
    return replace(card.with_fence(BY_CLEANING, fence), use=use)


def _with_stage(
    use: Use, card: PciAddress, provider: Provider | None, snapshot: Snapshot, now: float
) -> Use:
    """Return the record of a dirty card, by who holds it now."""
    found = {each.holder for each in snapshot.usage.holdings if each.card == card and each.whole}
    tenants = sorted(each.id for each in found if each.kind in _TENANTS)
    # Another process may have seen the end of an allocation that this reading still has.
    is_stale = bool(provider and _is_newer(use, provider))
    has_allocation = not is_stale and any(each.kind is HolderKind.ALLOCATION for each in found)
    if tenants:
        stage = Stage.IN_USE
    elif use.stage is Stage.IN_USE and _is_unknown(snapshot, Topic.GUESTS):
        return use
    elif has_allocation or (
        use.is_dirty and not use.awaits_cleaning and _is_unknown(snapshot, Topic.ALLOCATIONS)
    ):
        stage = Stage.LEFT if use.guests else Stage.ALLOCATED
    elif use.awaits_cleaning:
        return use
    else:
        mark = ProviderMark.of(provider) if provider else None
        return Use(Stage.WAITING, now, use.guests, use.boot, idle_as=mark)
    guests = tuple(dict.fromkeys((*use.guests, *tenants)))[-_GUESTS_KEPT:]
    return Use(stage, use.since if stage is use.stage else now, guests, snapshot.host.signals.boot)


def _is_unknown(snapshot: Snapshot, topic: Topic) -> bool:
    unknown = snapshot.usage.unknown.get(topic)
    return bool(unknown and (unknown.has_last_value or not unknown.excused))


def _may_have_been_used(use: Use, provider: Provider, reserved: Collection[str]) -> bool:
    if use.is_vouched_for or _is_newer(use, provider):
        return False
    before, now = use.idle_as, ProviderMark.of(provider)
    if is_spent(provider) and not (before and provider.uuid in reserved):
        return True
    if before is None:
        return False
    explained = (before.traits != now.traits) + (before.reserved != now.reserved)
    return before.uuid != now.uuid or now.generation > before.generation + explained


def _is_newer(use: Use, provider: Provider) -> bool:
    """Whether the record knows the provider at least as far as this reading does."""
    mark = use.idle_as
    return bool(mark and mark.uuid == provider.uuid and mark.generation >= provider.generation)


def _is_still_needed(use: Use, provider: Provider | None, snapshot: Snapshot) -> bool:
    """Whether a card that is not watched has been cleaned, and may not have been released yet."""
    if provider is None:
        return bool(use.idle_as) and _is_unknown(snapshot, Topic.ALLOCATIONS)
    return _is_newer(use, provider) and is_spent(provider)


def _version(provider: Provider) -> tuple[str, int]:
    return provider.uuid, provider.generation
