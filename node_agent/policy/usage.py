"""The rules for each GPU: may it be given out, and may it be changed?

Every command and feature asks here, and a dry run asks the same functions as a real one. A feature
says what it wants a card for, and has no rule of its own about holders, fences or Nova.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

from node_agent.model.pci import PciAddress
from node_agent.model.provider import ProviderTree
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.surroundings import Surroundings
from node_agent.model.task import Impact, Purpose, Reach
from node_agent.model.text import listed, one_line
from node_agent.model.usage import (
    CYBORG,
    LEAVING,
    CardUsage,
    Holder,
    HolderKind,
    Holding,
    Obstacle,
    Owner,
    Topic,
    Unit,
    Usage,
)
from node_agent.policy import card_usage, catalogue, holders, obstacles, providers
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.inventories import released
from node_agent.policy.traits import DISABLED

# Giving out


class Handout(enum.Enum):
    """Why someone asks whether a unit may be given out."""

    ANY = enum.auto()
    """It is for anyone, so every holder and every doubt counts."""
    PICK = enum.auto()
    """The agent chooses cards for someone."""
    PARTITION = enum.auto()
    """The agent lists its partitions, which must not change while Placement is down."""
    POD = enum.auto()
    """The kubelet gives it out. It knows its own pods, and after a restart it lists none while
    their processes still have the GPUs open."""
    POD_PARTITION = enum.auto()
    """The agent chooses a partition for the kubelet."""
    POD_SCHEDULER = enum.auto()
    """A scheduler gives it out, which keeps track of its pods and of their processes itself."""
    COUNT = enum.auto()
    """Free slots are counted. They leave out what is held, and Placement refuses what is
    allocated, so its outage need not rewrite every host's status."""


_PASSES_OVER_UNHEALTHY = {
    Handout.PICK,
    Handout.PARTITION,
    Handout.POD_PARTITION,
    Handout.POD_SCHEDULER,
}
_NEED_NOT_KNOW = {
    Handout.PARTITION: {Topic.ALLOCATIONS},
    Handout.POD: {Topic.PODS, Topic.ALLOCATIONS},
    Handout.POD_PARTITION: {Topic.PODS, Topic.ALLOCATIONS},
    Handout.POD_SCHEDULER: set(Topic) - {Topic.FENCES},
    Handout.COUNT: {Topic.ALLOCATIONS},
}
_KNOWS_HOLDERS = {
    Handout.POD: {HolderKind.PROCESS},
    Handout.POD_SCHEDULER: {HolderKind.POD, HolderKind.PROCESS},
    Handout.COUNT: set(HolderKind),
}


def why_unfit(usage: Usage, unit: Unit, handout: Handout = Handout.ANY) -> Obstacle | None:
    """Return what is wrong with the unit's cards themselves. Nothing else concerns its holder."""
    for address in unit.cards:
        if trouble := _trouble(usage.cards.get(address), unit.plugin, handout):
            return Obstacle(
                Reason.NOT_SCHEDULABLE, f"{address} {trouble}", "See `node-agent doctor`."
            )
    return None


def why_not_give_out(usage: Usage, unit: Unit, handout: Handout = Handout.ANY) -> Obstacle | None:
    """Return what keeps the unit from going to someone new, or None if it may."""
    if unfit := why_unfit(usage, unit, handout):
        return unfit
    may_carry_any_mdev = unit.part is None and any(usage.cards[c].has_vgpu for c in unit.cards)
    for holding in _overlapping(usage, unit):
        if holding.holder.kind in _KNOWS_HOLDERS.get(handout, ()):
            continue
        if may_carry_any_mdev or not holding.is_unplaced:
            return obstacles.taken(holding)
    needed = set(Topic).difference(_NEED_NOT_KNOW.get(handout, ()))
    if unit.plugin is None:
        needed.discard(Topic.OWNERS)
    if _belongs_to_plugins(usage, unit):
        needed.discard(Topic.ALLOCATIONS)
    for topic, unknown in usage.unknown.items():
        if topic in needed and not unknown.excused:
            return unknown.obstacle
    return None


def _trouble(card: CardUsage | None, plugin: Owner | None, handout: Handout) -> str | None:
    if card is None:
        return "is gone"
    if card.unhealthy and handout in _PASSES_OVER_UNHEALTHY:
        return "is unhealthy"
    if card.fences == (LEAVING,):
        return "is decommissioned"
    if card.fences:
        return "is fenced"
    if not card.answers:
        return "does not answer"
    if plugin and plugin != card.plugin:
        return "is not this plugin's alone"
    return None


def _overlapping(usage: Usage, unit: Unit) -> Iterator[Holding]:
    """Yield the holdings that overlap the unit, and the mdevs that could."""
    for holding in usage.holdings:
        same_part = unit.part is None or holding.whole or holding.part in (None, unit.part)
        on_unit = (holding.card in unit.cards and same_part) or holding.function in unit.functions
        if on_unit or holding.is_unplaced:
            yield holding


def _belongs_to_plugins(usage: Usage, unit: Unit) -> bool:
    """Whether only plugins offer the cards, which then have no provider to allocate on."""
    cards = [usage.cards.get(address) for address in unit.cards]
    return bool(cards) and all(card and card.plugin for card in cards)


# Changing

_TAKES_NOTHING_AWAY = {Impact.TIDY, Impact.SET_UP, Impact.RESTORE}
_GIVES_BACK = {Impact.RESTORE, Impact.MAKE_ROOM}
_HARMLESS_TO_NEW_GUESTS = {Impact.TIDY, Impact.RESTORE}
"""A guest that lands on the card meanwhile loses nothing, so the fence is not waited for."""

# The kernel cuts a process's name after 15 characters.
_VGPU_MANAGER = ("nvidia-vgpu-mgr", "nvidia-vgpud")
"""These always have their cards open, and let go by themselves."""
_MONITORS = (
    *("nvidia-persiste", "nvidia-smi", "nvidia-gridd", "nvidia-powerd", "nv-fabricmanage"),
    *("nv-hostengine", "dcgm-exporter", "nvidia-device-p", "gpu-feature-dis"),
)
"""These run nothing on a card, and are in the way only when it is to leave its driver."""

_DISABLE_NOVA = "`openstack compute service set --disable HOST nova-compute`"


def why_not_change(
    snapshot: Snapshot, card: PciAddress, purpose: Purpose, around: Surroundings
) -> list[Obstacle]:
    """Return all that keeps the card from being changed for this purpose."""
    change = _Change(snapshot, card, purpose, around)
    if host_is_leaving := change.on_leaving_host():
        return [host_is_leaving]
    found = [*change.other_work(), *change.in_use(), *change.links()]
    if purpose.impact is Impact.TEST:
        return found or [*change.against_a_test()]
    if found or around.is_forced:
        return found
    return [*filter(None, (part.where_no_fence_can_hold() for part in change.of_each_card()))]


def why_fence_does_not_hold(
    snapshot: Snapshot, card: PciAddress, purpose: Purpose, around: Surroundings
) -> Obstacle | None:
    """Return why a guest could still land on the card, now that its fence has been published.

    After `why_not_change` has allowed the change, this is what a person has forced, or a write
    that has failed.
    """
    changes = _Change(snapshot, card, purpose, around).of_each_card()
    failed_writes = (change.still_on_offer() for change in changes)
    forced = (change.where_no_fence_can_hold() for change in changes)
    return next(filter(None, (*failed_writes, *forced)), None)


def why_not_retire(snapshot: Snapshot, around: Surroundings) -> list[Obstacle]:
    """Return all that keeps the whole host from being decommissioned."""
    return [*host_in_use(snapshot), *_against_leaving_placement(snapshot, around)]


def host_in_use(snapshot: Snapshot, with_placement: bool = True) -> list[Obstacle]:
    """Return who holds any GPU of the host, even one that has vanished, or why that is unknown."""
    usage = snapshot.usage
    held_cards = filter(None, (holding.card for holding in usage.holdings))
    unit = Unit((*usage.cards, *held_cards))
    holdings = list(_overlapping(usage, unit))
    topics = {Topic.GUESTS, Topic.PODS}
    if not with_placement:
        holdings = [held for held in holdings if held.holder.kind is not HolderKind.ALLOCATION]
    elif not _belongs_to_plugins(usage, unit):
        topics.add(Topic.ALLOCATIONS)
    return [*_doubts(usage, topics), *obstacles.held(holdings), *_unreadable(usage, unit)]


def may_have_a_tenant(usage: Usage, card: PciAddress) -> bool:
    """Whether a guest or a pod has the card, or whether that is unknown."""
    tenants = (HolderKind.GUEST, HolderKind.POD)
    holdings = (held for held in _overlapping(usage, Unit((card,))) if held.holder.kind in tenants)
    is_held = any(not (held.is_unplaced and usage.cards[card].on_vfio) for held in holdings)
    return is_held or any(_doubts(usage, {Topic.GUESTS, Topic.PODS}))


def unit_of(snapshot: Snapshot, card: PciAddress, reach: Reach) -> Unit:
    """Return the cards and the other functions that a change of this reach disturbs."""
    gpu = snapshot.host.gpu(card)
    if gpu and reach is Reach.GROUP:
        return card_usage.group_of(snapshot.usage, gpu)
    in_slot = (other for other in snapshot.host.hardware.addresses if other.shares_slot(card))
    return Unit((card,), functions=frozenset(in_slot if reach is Reach.DRIVER else ()))


@dataclass(frozen=True)
class _Change:
    """One wish to change one card. Each public method is one group of rules."""

    snapshot: Snapshot
    card: PciAddress
    purpose: Purpose
    around: Surroundings

    def of_each_card(self) -> list["_Change"]:
        """Return the same wish for every card that it disturbs."""
        return [replace(self, card=address) for address in self._unit.cards]

    def on_leaving_host(self) -> Obstacle | None:
        if self._impact in (Impact.TIDY, Impact.RETIRE):
            return None
        if self.snapshot.lifecycle.decommission:
            remedy = "Run `node-agent onboard` to use it again."
            return Obstacle("Decommissioned", "The host is decommissioned", remedy)
        if self.snapshot.is_withdrawn:
            remedy = "Run `node-agent sync` first."
            return Obstacle("Withdrawn", "The agent has withdrawn from this host", remedy)
        return None

    def other_work(self) -> Iterator[Obstacle]:
        """Yield a task that is running, or a reset that has left the card half restored."""
        boot = self.snapshot.host.signals.boot
        for address in self._unit.cards:
            tasks = self._usage.cards[address].tasks
            if address in self.around.busy:
                yield busy(address, [task.name for task in tasks.values() if task.is_fence])
                continue
            for source, task in tasks.items():
                is_unfinished = task.has_touched_card and not task.is_ended_by_reboot(boot)
                is_anothers = source != self.purpose.fence_source
                if task.impact is Impact.RESET and is_unfinished and is_anothers:
                    remedy = f"Run `node-agent reset {address}`, or see `node-agent history`."
                    yield Obstacle("ResetUnderWay", f"A reset of {address} has not ended", remedy)

    def in_use(self) -> Iterator[Obstacle]:
        """Yield the holders that the change would harm, and the sources that cannot tell."""
        yield from _doubts(self._usage, self._must_know())
        holdings = [held for held in self._holdings() if self._would_harm(held)]
        yield from obstacles.held(holdings)
        yield from _unreadable(self._usage, self._unit)

    def links(self) -> Iterator[Obstacle]:
        """Yield the partitions and the linked cards that the change would disturb."""
        if self._impact is Impact.RESET:
            yield from self._busy_peers()
        if not disturbs_links(self.purpose):
            return
        for address in self._unit.cards:
            if partition := self.around.links.partitions.get(address):
                cause = f"{address} is in partition {partition.number}, which is {partition.state}"
                remedy = f"Run `node-agent fabric deactivate {partition.number}` first."
                yield Obstacle(Reason.PARTITION_ACTIVE, cause, remedy)
            elif (error := self.around.links.unknown.get(address)) and not self._gives_back:
                cause = f"Whether {address} is in a partition is unknown. {error}"
                yield Obstacle(error.reason, cause, "", type(error), is_doubt=True)

    def against_a_test(self) -> Iterator[Obstacle]:
        """A test is not worth taking a card out of scheduling, so nobody may be able to want it.

        Nova may take any free mdev, and a guest cannot start while its group is open.
        """
        card = self._usage.cards[self.card]
        if any(self._usage.cards[address].plugin for address in self._unit.cards):
            yield Obstacle("PluginOffersGpu", "the kubelet could give the card to a pod")
        if card.unhealthy:
            yield Obstacle("GpuUnhealthy", "the card is Unhealthy")
        stays_fenced = card.fences and not (self._why_no_fence() or self._is_on_offer())
        if not stays_fenced and self._nova_may_come():
            yield Obstacle("NovaCouldSchedule", "Nova could schedule a guest here")

    def where_no_fence_can_hold(self) -> Obstacle | None:
        if not self._needs_fence() or not (why := self._why_no_fence()):
            return None
        nova_is_away = _is_disabled(self._tree) or self.around.nova_is_stopped
        own_tree_is_out_of_reach = self.around.builds_tree and not self.snapshot.placement
        if nova_is_away and not (own_tree_is_out_of_reach and self.around.ledgers):
            return None
        cause = f"Nova could still schedule onto {self.card}, and no fence can hold. {why}"
        remedy = f"Run {_DISABLE_NOVA}, or stop nova-compute. A command also takes --force."
        return Obstacle(Reason.FENCE_INEFFECTIVE, cause, remedy, yields_to_force=True)

    def still_on_offer(self) -> Obstacle | None:
        """Return an obstacle if Placement offers the card although a fence there can hold."""
        if not self._needs_fence() or self._why_no_fence() or not self._is_on_offer():
            return None
        fence = self.snapshot.health.gpus[self.card].fence
        why = fence.effect.depends_on if fence else ""
        cause = f"Nova could still schedule onto {self.card}. {why}"
        return Obstacle(Reason.FENCE_INEFFECTIVE, cause, "See `node-agent sync` for the cause.")

    @property
    def _impact(self) -> Impact:
        return self.purpose.impact

    @property
    def _gives_back(self) -> bool:
        return self._impact in _GIVES_BACK

    @property
    def _usage(self) -> Usage:
        return self.snapshot.usage

    @property
    def _unit(self) -> Unit:
        return unit_of(self.snapshot, self.card, self.purpose.reach)

    @property
    def _tree(self) -> ProviderTree | None:
        return self.snapshot.placement.tree if self.snapshot.placement else None

    def _is_on_offer(self) -> bool:
        """Whether the card has an inventory in Placement that no fence is known to close."""
        if self.snapshot.health.gpus[self.card].fence_holds or self._tree is None:
            return False
        found = holders.gpu_providers(self.snapshot, self._tree)
        return any(card == self.card and provider.inventories for provider, _, card in found)

    def _must_know(self) -> set[Topic]:
        topics = {Topic.GUESTS, Topic.PODS}
        if self.snapshot.is_booting and self._impact in _TAKES_NOTHING_AWAY:
            topics.clear()
        if self._could_harm_a_build() and not _belongs_to_plugins(self._usage, self._unit):
            topics.add(Topic.ALLOCATIONS)
        return topics

    def _could_harm_a_build(self) -> bool:
        """Whether a guest that is being built on the card could lose its device."""
        if self.snapshot.is_booting or self._impact in _HARMLESS_TO_NEW_GUESTS:
            return False
        return not (self._impact is Impact.SET_UP and self._is_bare())

    def _needs_fence(self) -> bool:
        """Whether its fence must hold. A test and a decommission ask about Nova instead."""
        return self._impact not in (Impact.TEST, Impact.RETIRE) and self._could_harm_a_build()

    def _is_bare(self) -> bool:
        """Whether the card has nothing to build on: no vGPU types, no VFs, and not itself."""
        gpu = self.snapshot.host.gpu(self.card)
        if gpu is None or gpu.has_vgpu or gpu.vfs or self.snapshot.host.nova.obstacle:
            return False
        return not AuditContext(self.snapshot, builds=True).passed_through(gpu)

    def _holdings(self) -> list[Holding]:
        """Return the holdings on the unit, with the processes that no guest or pod explains."""
        holdings = list(_overlapping(self._usage, self._unit))
        processes = [p for p in self.around.processes.get(self.card, ()) if self._minds(p)]
        known = [held for held in holdings if held.holder.kind is not HolderKind.PROCESS]
        if not processes or any(held.card == self.card and held.holder.running for held in known):
            return holdings
        return [*known, *(Holding(process, self.card) for process in processes)]

    def _minds(self, process: Holder) -> bool:
        if process.name.startswith(_VGPU_MANAGER):
            return False
        return self.purpose.reach is not Reach.CARD or not process.name.startswith(_MONITORS)

    def _would_harm(self, holding: Holding) -> bool:
        holder = holding.holder
        if self._impact is Impact.TIDY:
            return False
        if holding.is_unplaced:
            may_carry_mdevs = not all(self._usage.cards[c].on_vfio for c in self._unit.cards)
            return may_carry_mdevs and self._impact is not Impact.SET_UP and not self._gives_back
        if not self._gives_back:
            return True
        if self.purpose.reach is Reach.GROUP:
            # A move to VFIO is what a stopped guest or a build of the whole card is waiting for.
            return holder.running or not holding.whole
        if holder.kind is HolderKind.GUEST:
            return holder.running and self.purpose.reach is not Reach.FREE_PARTS
        return holder.kind is not HolderKind.ALLOCATION or self._impact is Impact.MAKE_ROOM

    def _busy_peers(self) -> Iterator[Obstacle]:
        gpus = self.snapshot.health.gpus
        model = gpus[self.card].id
        if not catalogue.is_linked(model):
            return
        peers = [a for a, gpu in gpus.items() if gpu.id == model and a != self.card]
        for obstacle in obstacles.held(h for h in self._usage.holdings if h.card in peers):
            cause = (
                f"A reset of {self.card} can disturb the cards linked to it, and {obstacle.cause}"
            )
            remedy = "Wait until they are all idle."
            yield replace(obstacle, reason="PeersInUse", cause=cause, remedy=remedy)

    def _why_no_fence(self) -> str | None:
        """Say why the card is offered in a way that no fence in Placement could stop."""
        if CYBORG in self._usage.cards[self.card].owners:
            return "The card is Cyborg's."
        context = AuditContext(self.snapshot, builds=False)
        gpu = self.snapshot.host.gpu(self.card)
        config = context.config
        by_pci = bool(gpu and context.passed_through(gpu))
        if by_pci and not config.report_in_placement:
            return "Passthrough needs [pci] report_in_placement in nova.conf."
        if by_pci and config.pci_in_placement is False:
            return "nova.conf has [filter_scheduler] pci_in_placement = false."
        if self.snapshot.placement:
            return None
        may_be_novas = by_pci or self.snapshot.host.nova.obstacle
        if may_be_novas or self.around.ledgers or (gpu and context.mdev_offers(gpu)):
            return "[placement] is switched off, or has no credentials."
        return None

    def _nova_may_come(self) -> bool:
        """Whether Nova could schedule onto this host, now or at any moment."""
        around = self.around
        if around.operator_is_onboarding and not around.builds_tree:
            return True  # The operator may enable the host at any moment.
        if around.nova_is_stopped:
            return False
        if self._tree and self._tree.root:
            return _nova_could_schedule(self._tree, around.builds_tree)
        return not around.builds_tree


def disturbs_links(purpose: Purpose) -> bool:
    """Whether the change breaks the card's NVLinks. A host that leaves ends its partitions."""
    return purpose.reach is not Reach.FREE_PARTS and purpose.impact is not Impact.RETIRE


def minds_processes(purpose: Purpose) -> bool:
    """Whether the change would take the card from under a process that has it open."""
    harmless = (Impact.TEST, Impact.TIDY, Impact.RETIRE)
    return purpose.reach is not Reach.FREE_PARTS and purpose.impact not in harmless


def busy(card: PciAddress, task_names: list[str]) -> Obstacle:
    """Return the obstacle for a card whose lock someone else holds."""
    what = f"its {task_names[0]}" if task_names else "another change"
    cause = f"{card} is busy with {what}"
    return Obstacle(Reason.CARD_BUSY, cause, "Wait, and see `node-agent history`.")


def _doubts(usage: Usage, topics: set[Topic]) -> Iterator[Obstacle]:
    """Yield the sources that cannot be read. For a change, no last value stands in for one."""
    return (unknown.obstacle for topic, unknown in usage.unknown.items() if topic in topics)


def _unreadable(usage: Usage, unit: Unit) -> Iterator[Obstacle]:
    cards = [a for a, card in usage.cards.items() if a in unit.cards and not card.readable]
    if cards:
        cause = f"{listed(cards)} cannot be read whole, so what is on it is unknown"
        yield Obstacle("DeviceUnreadable", cause, "See `node-agent doctor`.", is_doubt=True)


def _is_disabled(tree: ProviderTree | None) -> bool:
    return bool(tree and tree.root and DISABLED in tree.root.traits)


def _nova_could_schedule(tree: ProviderTree, builds_tree: bool) -> bool:
    is_novas = not builds_tree or bool(tree.root and providers.is_novas(tree.root))
    return is_novas and not _is_disabled(tree)


def _against_leaving_placement(snapshot: Snapshot, around: Surroundings) -> Iterator[Obstacle]:
    if snapshot.placement_error:
        return  # That the allocations are unknown says it all.
    tree = snapshot.placement.tree if snapshot.placement else None
    has_nova = not (around.builds_tree or snapshot.host.nova.absent)
    if tree is None:
        remedy = "Set [placement] enabled = true."
        if has_nova:
            cause = "Placement is switched off, so it is unknown whether Nova could schedule here"
            yield Obstacle("NovaUnknown", cause, remedy)
        if around.ledgers:
            cause = "The agent has published to Placement, which is switched off now"
            yield Obstacle("PlacementOff", cause, remedy)
    elif tree.root is None:
        was_found = around.ledgers or around.has_root_id or snapshot.lifecycle.decommission
        if has_nova and not was_found:
            cause = f"Nova is set up here, and no root provider was ever found for {tree.name}"
            remedy = "Name it in [placement] root_provider. If there is none, set owner = agent."
            yield Obstacle("NovaUnknown", cause, remedy)
    elif _nova_could_schedule(tree, around.builds_tree):
        cause = f"Nova could still schedule here: {one_line(tree.root.name)} lacks {DISABLED}"
        yield Obstacle("NovaCouldSchedule", cause, f"Disable it with {_DISABLE_NOVA}.")
    elif around.builds_tree and not providers.is_novas(tree.root):
        # Deleting one of the agent's providers would drop someone else's reservation with it.
        ledger = around.ledgers.get(tree.root.uuid)
        for child in filter(providers.is_own, tree.children):
            inventories = released(child, ledger) if ledger else child.inventories
            if any(inventory.reserved for inventory in inventories.values()):
                cause = f"Someone else has a reservation on {one_line(child.name)}"
                remedy = "Release it with `node-agent unfence --force`."
                yield Obstacle("ProviderReserved", cause, remedy)
