"""Keeps each card's record of use, so that no card goes from one tenant to the next uncleaned.

Three things make a card dirty: a tenant is seen on it; Nova has reserved it for one-time use; or
its provider has changed in a way that an allocation, which nobody saw, would explain. A card of
which nothing is known is cleaned too, but only a few at a time, since the rest are on offer.
"""

import itertools
from collections.abc import Collection, Sequence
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
_BACKLOG_SHARE = 4
"""Of so many cards, one at a time is taken out of scheduling only because it is UNKNOWN."""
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
    is_full = all(held.reserved >= held.total for held in provider.inventories.values())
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
        use = snapshot.uses.get(card, Use())
        known = snapshot.usage.cards.get(card)
        is_idle = known and not known.fences and card not in held
        if is_idle and is_spent(provider) and not (_is_newer(use, provider) or use.is_vouched_for):
            found.setdefault(card, Use(Stage.WAITING))
    return found


def follow(history: History, snapshot: Snapshot, reserved: Collection[str], now: float) -> History:
    """Return the history with each card's use, and its cleaning fence, as the snapshot shows them.

    `reserved` are the providers whose reservation is the agent's own.
    """
    providers = pci_providers(snapshot)
    cards = [
        with_use(card, _followed(card, providers.get(card.address), snapshot, reserved, now))
        for card in history.cards
    ]
    due = _next_of_backlog(cards, snapshot)
    cards = [_queued(card, now) if card.address in due else card for card in cards]
    return replace(history, cards=tuple(cards), tenants=_tenants(history, snapshot))


def _tenants(history: History, snapshot: Snapshot) -> frozenset[str]:
    """Return who holds the cards, which a boot must know before it can ask anyone."""
    kinds = (HolderKind.GUEST, HolderKind.ALLOCATION)
    seen = frozenset(
        held.holder.id for held in snapshot.usage.holdings if held.holder.kind in kinds
    )
    is_unsure = snapshot.is_booting or snapshot.usage.unknown.keys() & {
        Topic.GUESTS,
        Topic.ALLOCATIONS,
    }
    return seen | history.tenants if is_unsure else seen


def without_provider(history: History, uuids: Collection[str], now: float) -> History:
    """Return the history once these providers are known to have been deleted.

    Whatever they have shown is lost with them. The agent's own come back with the same UUID and a
    generation that starts anew, which must not be taken for an earlier reading.
    """

    def changed(card: Card) -> Card:
        use = card.use
        if not (use and use.idle_as and use.idle_as.uuid in uuids):
            return card
        if use.is_dirty or use.is_vouched_for:
            return replace(card, use=replace(use, idle_as=use.idle_as.lost()))
        return with_use(card, Use(Stage.WAITING, now, boot=history.boot))

    return replace(history, cards=tuple(map(changed, history.cards)))


def released_after_task(card: Card, before: Snapshot, after: Snapshot) -> Card:
    """Return the card with a note that only its task's fence has reserved its provider.

    The agent's reservation of a one-time-use provider otherwise stays, as it may hide Nova's.
    """
    was = pci_providers(before).get(card.address)
    now = pci_providers(after).get(card.address)
    if not (was and now) or is_spent(was) or not is_spent(now):
        return card
    use = card.use or Use(Stage.UNKNOWN)
    was_held = any(held.card == card.address for held in before.usage.holdings)
    if use.is_dirty or was_held or _version(now) != (was.uuid, was.generation + 1):
        return card
    return replace(card, use=replace(use, idle_as=ProviderMark.of(now)))


def _followed(
    card: Card, provider: Provider | None, snapshot: Snapshot, reserved: Collection[str], now: float
) -> Use | None:
    use = card.use or Use(Stage.UNKNOWN)
    if use.is_dirty:
        return _with_stage(use, card.address, provider, snapshot, now)
    if not snapshot.usage.is_cleaned(card.address):
        return _unwatched(use, card.address, provider, snapshot, now)
    dirty = _with_stage(replace(use, guests=()), card.address, provider, snapshot, now)
    has_tenant = not dirty.awaits_cleaning
    # A card that changes its shape is off offer anyway, and goes to another kind of tenant.
    changes_shape = use.stage is Stage.SHARED or (use.stage is Stage.UNKNOWN and _is_reshaped(card))
    if has_tenant or changes_shape or (provider and _may_have_been_used(use, provider, reserved)):
        return dirty
    if use.stage is Stage.UNKNOWN and use.boot is None:
        use = replace(use, boot=snapshot.host.signals.boot)  # From now on a tenant would be seen.
    if provider and not _is_newer(use, provider):
        return replace(use, idle_as=ProviderMark.of(provider), is_vouched_for=False)
    return use


def _unwatched(
    use: Use, card: PciAddress, provider: Provider | None, snapshot: Snapshot, now: float
) -> Use | None:
    """Return the record of a card that is not cleaned after each tenant, or not now."""
    if _is_still_needed(use, provider, snapshot):
        return use
    gpu = snapshot.host.gpu(card)
    is_shared = use.stage is Stage.SHARED or bool(gpu and (gpu.has_vgpu or gpu.vfs))
    if snapshot.usage.cleaner and is_shared:
        was_whole = use.stage is Stage.UNKNOWN and use.idle_as
        boot = snapshot.host.signals.boot
        return Use(Stage.WAITING, now, boot=boot) if was_whole else Use(Stage.SHARED)
    # Should cleaning be switched on, a card that is known to have had a tenant goes first.
    holders_now = (held.holder for held in snapshot.usage.holdings if held.card == card)
    tenants = (holder.id for holder in holders_now if holder.kind is not HolderKind.PROCESS)
    guests = use.guests or tuple(itertools.islice(tenants, 1))
    return Use(Stage.UNKNOWN, guests=guests) if guests else None


def _is_reshaped(card: Card) -> bool:
    return any(task.changes_shape for task in card.tasks.values())


def _next_of_backlog(cards: Sequence[Card], snapshot: Snapshot) -> list[PciAddress]:
    """Return the UNKNOWN cards whose turn has come. One that fails keeps its place.

    So a site's command that is broken takes only these few out of scheduling.
    """
    usage = snapshot.usage
    if usage.cleaner is None or _is_unknown(snapshot, Topic.GUESTS):
        return []
    uses = {card.address: card.use for card in cards if card.use}
    taken = sum(use.is_backlog and use.awaits_cleaning for use in uses.values())
    places = max(1, len(usage.cleaner.cards) // _BACKLOG_SHARE) - taken
    held = {holding.card for holding in usage.holdings}
    waiting = [
        address
        for address, use in uses.items()
        if use.stage is Stage.UNKNOWN and usage.is_cleaned(address) and address not in held
        if usage.cards[address].answers and not usage.cards[address].unhealthy
    ]
    waiting.sort(key=lambda address: not uses[address].guests)
    return waiting[: max(places, 0)]


def _queued(card: Card, now: float) -> Card:
    assert card.use
    waiting = replace(card.use, stage=Stage.WAITING, since=now, guests=(), is_backlog=True)
    return with_use(card, waiting)


def with_use(card: Card, use: Use | None) -> Card:
    """Return the card with this record, and fenced if it has no tenant and is not clean."""
    fence = None
    if use and use.awaits_cleaning:
        start = "Its cleaning has failed" if use.stage is Stage.FAILED else "It waits to be cleaned"
        reason = one_line(f"{start}: {use.note}" if use.note else start, REASON_LIMIT)
        fence = FenceRequest(reason.rstrip("."), use.since)
    card = card.with_fence(BY_CLEANING, fence)
    return card if use == card.use else replace(card, use=use)


def _with_stage(
    use: Use, card: PciAddress, provider: Provider | None, snapshot: Snapshot, now: float
) -> Use:
    """Return the record of a dirty card, by who holds it now."""
    found = {held.holder for held in snapshot.usage.holdings if held.card == card and held.whole}
    tenants = sorted(holder.id for holder in found if holder.kind in _TENANTS)
    # Another process may have seen the end of an allocation that this reading still has.
    is_stale = bool(provider and _is_newer(use, provider))
    has_allocation = not is_stale and any(holder.kind is HolderKind.ALLOCATION for holder in found)
    was_held = use.is_dirty and not use.awaits_cleaning
    # A tenant that is not seen now may have had the card until a moment ago.
    boot = snapshot.host.signals.boot
    mark = ProviderMark.of(provider) if provider else None
    if tenants:
        stage = Stage.IN_USE
    elif use.stage is Stage.IN_USE and _is_unknown(snapshot, Topic.GUESTS):
        return use
    elif has_allocation or (was_held and _is_unknown(snapshot, Topic.ALLOCATIONS)):
        stage = Stage.LEFT if use.guests else Stage.ALLOCATED
    elif not use.awaits_cleaning:
        return Use(Stage.WAITING, now, use.guests, boot, idle_as=mark)
    elif mark is None or is_stale:
        return use
    else:
        was_used_again = use.idle_as is not None and _hides_an_allocation(use.idle_as, mark)
        return replace(use, idle_as=mark, boot=boot if was_used_again else use.boot)
    guests = tuple(dict.fromkeys((*use.guests, *tenants)))[-_GUESTS_KEPT:]
    return Use(stage, use.since if stage is use.stage else now, guests, boot)


def _is_unknown(snapshot: Snapshot, topic: Topic) -> bool:
    unknown = snapshot.usage.unknown.get(topic)
    return bool(unknown and (unknown.has_last_value or not unknown.excused))


def _may_have_been_used(use: Use, provider: Provider, reserved: Collection[str]) -> bool:
    if use.is_vouched_for or _is_newer(use, provider):
        return False
    if is_spent(provider) and not (use.idle_as and provider.uuid in reserved):
        return True
    return use.idle_as is not None and _hides_an_allocation(use.idle_as, ProviderMark.of(provider))


def _hides_an_allocation(before: ProviderMark, now: ProviderMark) -> bool:
    """Whether more has happened to a provider than its traits and its reservation explain."""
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
