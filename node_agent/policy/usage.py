"""The one answer for each GPU: may it be given out, and may it be reconfigured?

`work_out` joins what the sources know into a Usage, once for each snapshot. Every command and
feature then asks the two questions here, and has no rule of its own about holders or fences.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from node_agent.model.gpu import Gpu, Health
from node_agent.model.health import BY_RESET
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.model.usage import (
    CYBORG,
    CardUsage,
    Contribution,
    Holder,
    HolderKind,
    Holding,
    Obstacle,
    Owner,
    Topic,
    Unknown,
    Usage,
)
from node_agent.policy import holders, owners
from node_agent.policy.doctor.context import AuditContext

LEAVING = "leaving"
"""The fence source of every card of a host that is being decommissioned."""

HELD = {
    HolderKind.GUEST: Reason.GUESTS_HOLD_GPUS,
    HolderKind.POD: Reason.PODS_HOLD_GPUS,
    HolderKind.ALLOCATION: Reason.GPUS_ALLOCATED,
    HolderKind.PROCESS: Reason.GPUS_OPEN,
}
"""The reason of an obstacle, by the kind of holder."""

_REMEDIES = {
    HolderKind.GUEST: "Move or delete the guest first.",
    HolderKind.POD: "Delete the pod first.",
    HolderKind.ALLOCATION: "Wait for the build or migration, or run `nova-manage placement audit`.",
    HolderKind.PROCESS: "Stop it first. `fuser -v /dev/vfio/* /dev/nvidia* /dev/dri/*` lists them.",
}


@dataclass(frozen=True, slots=True)
class Unit:
    """What a question is about: whole cards, or one VF or mdev of a card."""

    cards: tuple[PciAddress, ...]
    part: str | None = None
    """The VF's address or the mdev's UUID."""
    functions: frozenset[PciAddress] = frozenset()
    """Functions that go with the cards, such as the other members of their IOMMU group."""


@dataclass(frozen=True, slots=True)
class Asker:
    """Who asks, as far as that changes the answer."""

    plugin: Owner | None = None
    """A device plugin may give out only the cards that it alone owns."""
    chooses: bool = False
    """Whether it picks cards for someone, and so skips one that is Unhealthy but not fenced."""
    has_it: bool = False
    """Whether it holds the unit already, so that other holders and unknown sources do not count."""
    restores: bool = False
    """Whether it gives a stopped guest its devices back, as after a reboot."""
    resets: bool = False
    """Whether the reset that is under way on the card is its own."""
    does_without: frozenset[Topic] = frozenset()
    """The topics that may be unknown, because the asker knows them itself or only reports."""
    ignores: Callable[[Holding], bool] = lambda _: False
    """A test for the holdings on whose behalf it asks, which are no obstacle to it."""


ANYONE = Asker()


def work_out(snapshot: Snapshot, contributions: Sequence[Contribution], builds_tree: bool) -> Usage:
    """Join what each source contributes with the snapshot's hardware and health."""
    host, health = snapshot.host, snapshot.health
    claims = (claim for each in contributions for claim in each.owners)
    card_owners = owners.of_cards(snapshot, claims, builds_tree)
    present, seen = {gpu.address: gpu for gpu in host.gpus}, {g.address: g for g in snapshot.gpus}
    leaving = (LEAVING,) if snapshot.lifecycle.decommission else ()
    cards = dict.fromkeys(host.hardware.unidentified, CardUsage(answers=False, readable=False))
    for address, verdict in health.gpus.items():
        gpu = present.get(address)
        cards[address] = CardUsage(
            fences=(verdict.fence.sources if verdict.fence and verdict.is_fenced else ()) + leaving,
            owners=card_owners.get(address, ()),
            answers=gpu is not None and address not in health.silent,
            unhealthy=verdict.health is Health.UNHEALTHY,
            readable=gpu.complete if gpu else address not in host.hardware.unidentified,
            on_vfio=bool(gpu and is_passthrough_driver(gpu.driver)),
            has_vgpu=address in seen and seen[address].vgpu,
        )
    unknown = {each.unknown.topic: each.unknown for each in contributions if each.unknown}
    if host.nova.obstacle:
        cause = "nova.conf cannot be followed, so it may be Nova's"
        unknown[Topic.OWNERS] = Unknown(Topic.OWNERS, Obstacle(Topic.OWNERS.value, cause))
    holdings = [holding for each in contributions for holding in each.holdings]
    # A guest's own allocation says nothing that the guest does not.
    of_guests = {(h.holder.id, h.card) for h in holdings if h.holder.kind is HolderKind.GUEST}
    holdings = [
        each
        for each in holdings
        if each.holder.kind is not HolderKind.ALLOCATION
        or (each.holder.id, each.card) not in of_guests
    ]
    opened = (gpu.address for gpu in host.gpus if gpu.vitals.is_open)
    run = next(filter(None, (each.kubelet_run for each in contributions)), None)
    cleaner = next(filter(None, (each.cleaner for each in contributions)), None)
    found = Usage(dict(sorted(cards.items())), tuple(holdings), unknown, run, cleaner)
    return with_open(found, opened)


def with_open(usage: Usage, opened: Iterable[PciAddress]) -> Usage:
    """Return the usage with a process holding each open card that no guest or pod runs on."""
    known = tuple(each for each in usage.holdings if each.holder.kind is not HolderKind.PROCESS)
    unexplained = set(opened).difference(each.card for each in known if each.holder.running)
    return replace(usage, holdings=known + holders.processes(unexplained))


def with_processes(usage: Usage, card: PciAddress, found: Sequence[Holder]) -> Usage:
    """Return the usage with these processes holding the card, unless a guest or pod explains them.

    Finding them is costly, and they are no obstacle to anything but an unbind. So only whoever is
    about to unbind looks for them.
    """
    others = [h for h in usage.holdings if (h.card, h.holder.kind) != (card, HolderKind.PROCESS)]
    if not found or any(each.card == card and each.holder.running for each in others):
        return usage
    return replace(usage, holdings=(*others, *(Holding(each, card) for each in found)))


def group_of(usage: Usage, gpu: Gpu) -> Unit:
    """Return the card with its IOMMU group, which VFIO gives out and rebinds only as a whole."""
    members = [m.address for m in (gpu.iommu_group.others if gpu.iommu_group else ())]
    others = (each for each in members if each in usage.cards)
    return Unit((gpu.address, *others), functions=frozenset(members))


def why_not_give_out(usage: Usage, unit: Unit, asker: Asker = ANYONE) -> Obstacle | None:
    """Return what keeps the unit from going to someone new, or None if it may."""
    for card in unit.cards:
        if trouble := _trouble(usage.cards.get(card), asker):
            return Obstacle(Reason.NOT_SCHEDULABLE, f"{card} {trouble}", "See `node-agent doctor`.")
    if asker.has_it:
        return None
    for each in _conflicting(usage, unit, asker):
        if not each.is_unplaced:
            holder = _describe(each.holder) + ("," if _is_shut_off(each.holder) else "")
            resource = f" as {each.resource}" if each.resource else ""
            cause = f"{holder} has {each.card or each.function}{resource}"
            return Obstacle(HELD[each.holder.kind], cause, _REMEDIES[each.holder.kind])
        if unit.part is None and any(usage.cards[card].has_vgpu for card in unit.cards):
            return Obstacle(HELD[each.holder.kind], _held(each), _REMEDIES[each.holder.kind])
    doubts = (each for each in _unknown(usage, unit, asker) if not each.excused)
    return next((e.obstacle for e in doubts if asker.plugin or e.topic is not Topic.OWNERS), None)


def why_not_reconfigure(usage: Usage, unit: Unit | None, asker: Asker = ANYONE) -> list[Obstacle]:
    """Return all that keeps the unit from being changed, or the whole host for None.

    Of the fences, only that of a reset is an obstacle here. A source that is away is one at once.
    """
    on_host = unit is None
    unit = unit or Unit((*usage.cards, *filter(None, (each.card for each in usage.holdings))))
    cards = [usage.cards[card] for card in unit.cards if card in usage.cards]
    # A card without vGPUs can have been promised only whole, which is what restoring is for.
    only_whole = asker.restores and not any(card.has_vgpu for card in cards)
    carries_no_mdev = only_whole or (not on_host and all(card.on_vfio for card in cards))
    topics = (
        {Topic.GUESTS, Topic.PODS} if only_whole else {Topic.GUESTS, Topic.PODS, Topic.ALLOCATIONS}
    )
    obstacles = [each.obstacle for each in _unknown(usage, unit, asker) if each.topic in topics]
    causes: dict[HolderKind, dict[str, None]] = {}
    for each in _conflicting(usage, unit, asker):
        waits_for_it = asker.restores and each.whole and not each.holder.running
        if not (waits_for_it or (each.is_unplaced and carries_no_mdev)):
            causes.setdefault(each.holder.kind, {})[_held(each)] = None
    obstacles += (
        Obstacle(HELD[kind], listed(found, 8, "; "), _REMEDIES[kind])
        for kind, found in causes.items()
    )
    resetting = [
        a for a, card in usage.cards.items() if a in unit.cards and BY_RESET in card.fences
    ]
    if resetting and not asker.resets:
        cause = f"A reset of {listed(resetting)} has not ended"
        obstacles.append(Obstacle("ResetUnderWay", cause, "Wait, or see `node-agent history`."))
    if unsure := [a for a, card in usage.cards.items() if a in unit.cards and not card.readable]:
        cause = f"{listed(unsure)} cannot be read whole, so what is on it is unknown"
        obstacles.append(Obstacle("DeviceUnreadable", cause, "See `node-agent doctor`."))
    return obstacles


def why_not_out_of_reach(snapshot: Snapshot, card: PciAddress) -> Obstacle | None:
    """Return why a new guest could still land on a fenced card, or None if none can."""
    verdict, context = snapshot.health.gpus[card], AuditContext(snapshot, builds=False)
    tree = snapshot.placement.tree if snapshot.placement else None
    if CYBORG in snapshot.usage.cards[card].owners:
        return Obstacle(Reason.FENCE_INEFFECTIVE, f"{card} is Cyborg's", f"First {CYBORG.remedy}.")
    if verdict.fence_holds:
        return None
    gpu, config = context.cards.get(card), context.config
    by_pci = bool(gpu and context.passed_through(gpu))
    asks_placement = not context.host.nova.config or (
        config.report_in_placement and config.pci_in_placement is not False
    )
    if tree:
        stocked = {of for each, _, of in holders.gpu_providers(snapshot, tree) if each.inventories}
        reachable = card in stocked or (by_pci and not asks_placement)
    else:
        reachable = by_pci or bool(gpu and context.mdev_offers(gpu))
    if not (reachable or (snapshot.host.nova.obstacle and not tree)):
        return None
    why = verdict.fence.effect.depends_on if verdict.fence else ""
    cause = f"Nova could still schedule onto {card}. {why}"
    if tree and card in stocked and (asks_placement or not by_pci):
        return Obstacle(Reason.FENCE_INEFFECTIVE, cause, "See GPUPlacementSynced.")
    remedy = "Disable the host in Nova, and make the change by command."
    return Obstacle(Reason.FENCE_INEFFECTIVE, cause, remedy, yields_to_command=True)


def is_doubt(obstacle: Obstacle) -> bool:
    """Whether the obstacle is a source that cannot be read, and no fact about the unit."""
    return obstacle.reason != Reason.NOT_SCHEDULABLE and obstacle.reason not in HELD.values()


def _trouble(card: CardUsage | None, asker: Asker) -> str | None:
    if card is None:
        return "is gone"
    if card.unhealthy and asker.chooses:
        return "is unhealthy"
    if card.fences:
        return "is decommissioned" if card.fences == (LEAVING,) else "is fenced"
    if not card.answers:
        return "does not answer"
    return "is not this plugin's alone" if asker.plugin not in (None, card.plugin) else None


def _conflicting(usage: Usage, unit: Unit, asker: Asker) -> Iterator[Holding]:
    """Yield the holdings that overlap the unit, and the mdevs that could."""
    for each in usage.holdings:
        overlaps = each.card in unit.cards and (
            unit.part is None or each.whole or each.part in (None, unit.part)
        )
        if (overlaps or each.is_unplaced or each.function in unit.functions) and not asker.ignores(
            each
        ):
            yield each


def _unknown(usage: Usage, unit: Unit, asker: Asker) -> Iterator[Unknown]:
    # A plugin's card has no provider on which a new allocation could land.
    cards = [usage.cards.get(card) for card in unit.cards]
    of_plugins = bool(cards) and all(card and card.plugin for card in cards)
    for topic, unknown in usage.unknown.items():
        if topic not in asker.does_without and not (topic is Topic.ALLOCATIONS and of_plugins):
            yield unknown


def _held(holding: Holding) -> str:
    holder, device = holding.holder, holding.card or holding.function
    if holder.kind is HolderKind.ALLOCATION:
        return f"{device} is allocated to {holder.name}"
    subject = device or f"the mdev {holding.mdev}, whose card is unknown,"
    return f"{subject} is held by {_describe(holder, with_id=True)}"


def _describe(holder: Holder, with_id: bool = False) -> str:
    if holder.kind is HolderKind.PROCESS:
        return (
            f"the process {holder.name} (pid {holder.id})" if holder.id else "a process on the host"
        )
    if holder.kind is HolderKind.ALLOCATION:
        return f"the allocation of {holder.name}"
    identity = f" ({holder.id})" if with_id and holder.id != holder.name else ""
    return (
        f"the {holder.kind} {holder.name}{identity}{', shut off' if _is_shut_off(holder) else ''}"
    )


def _is_shut_off(holder: Holder) -> bool:
    return holder.kind is HolderKind.GUEST and not holder.running
