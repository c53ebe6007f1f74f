"""Gathers what a plan needs of each card, and compares the host with its layout."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from node_agent.agent import binding
from node_agent.agent.agent import Agent
from node_agent.control.drivers import Drivers
from node_agent.features.layout.model import (
    FENCE_SOURCE,
    Card,
    Layout,
    NotReady,
    Record,
    Restart,
    Shape,
    State,
)
from node_agent.features.layout.nova import process
from node_agent.features.layout.nvidia_smi import NvidiaSmi
from node_agent.features.layout.policy import (
    awaiting,
    card_plan,
    ordering,
    restoring,
    selection,
    steps,
)
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.features.layout.programs import Programs
from node_agent.features.layout.state import record_file, restart_file
from node_agent.host import mdevctl
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu, Mdev
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy import card_usage
from node_agent.policy.catalogue import AMD, INTEL, NVIDIA
from node_agent.policy.doctor.context import AuditContext
from node_agent.threads import side_by_side

_VENDORS_DRIVERS = {NVIDIA: ("nvidia",), AMD: ("gim", "amdgpu"), INTEL: ("xe", "i915")}


class Inspector:
    """Reads cards and plans for them. It changes nothing."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.programs = Programs(agent.settings)
        self.record = record_file(agent.settings.state_path)
        self._restart = restart_file(agent.settings.state_path)

    def cards(self, snapshot: Snapshot) -> list[Card]:
        record = self.record.read()
        return [self.card(gpu, snapshot, record) for gpu in snapshot.host.gpus]

    def card(self, gpu: Gpu, snapshot: Snapshot, record: Record) -> Card:
        usage = snapshot.usage.cards.get(gpu.address)
        verdict = snapshot.health.gpus.get(gpu.address)
        tag = verdict.tag if verdict else None
        return Card(
            gpu,
            NvidiaSmi(self.programs, gpu),
            replace(record.of(gpu), order=record.order_for(tag)),
            self._agent.settings.host,
            self._host_driver(gpu),
            _defined_on(gpu, snapshot.host.defined_mdevs),
            task=usage.tasks.get(FENCE_SOURCE) if usage else None,
            type_names=verdict.type_names if verdict else {},
            tag=tag,
        )

    def read_again(self, card: Card) -> Card:
        """Return the card as it is after a step."""
        sources = self._agent.sources
        gpu = sources.read_card(card.gpu)
        if not gpu.complete:  # A driver may still be adding or removing its files.
            self._agent.machine.wait_until(lambda: sources.read_card(card.gpu).complete)
            gpu = sources.read_card(card.gpu)
        if not gpu.complete:
            raise Refused("DeviceUnreadable", "It cannot be read whole", "See the kernel log.")
        defined = _defined_on(gpu, mdevctl.read_definitions(sources.root))
        return replace(card, gpu=gpu, driver=NvidiaSmi(self.programs, gpu), defined=defined)

    def compare(self, layout: Layout, force: bool = False) -> list[CardPlan]:
        """Plan for every card, and hold back those that may not be changed now.

        A command reads Placement only if something is to be done, or an mdev's card is unknown.
        """
        agent = self._agent
        snapshot = agent.snapshot()
        plans = self.plans(layout, snapshot)
        has_unplaced_mdev = any(holding.is_unplaced for holding in snapshot.usage.holdings)
        if has_unplaced_mdev and snapshot.is_booting and snapshot.placement:
            latest = agent.scanner.reread(allocations=True)
        elif has_unplaced_mdev or not all(
            plan.is_in_layout and not plan.nova_lag for plan in plans
        ):
            latest = agent.tasks.snapshot()
        else:
            return plans
        awaits_tree = latest is not snapshot and any(plan.nova_lag for plan in plans)
        if awaits_tree or latest.usage.holdings != snapshot.usage.holdings:
            plans = self.plans(layout, latest)
        return self.ask(plans, latest, force)

    def ask(
        self,
        plans: list[CardPlan],
        snapshot: Snapshot,
        force: bool,
        own: Collection[PciAddress] = (),
    ) -> list[CardPlan]:
        """Ask the core whether the plans may go ahead. `own` are cards that the caller has."""
        purposes = {plan.address: plan.purpose for plan in plans if plan.purpose}
        in_the_way = self._agent.tasks.obstacles(snapshot, purposes, force, own)
        return [
            card_plan.held_back(plan, in_the_way[plan.address])
            if plan.address in in_the_way
            else plan
            for plan in plans
        ]

    def plans(
        self,
        layout: Layout,
        snapshot: Snapshot,
        own: Collection[PciAddress] = (),
        finished: Collection[PciAddress] = (),
    ) -> list[CardPlan]:
        """Plan for every card. The caller has acquired `own`, and has changed `finished`."""
        cards = [
            replace(card, task=None) if card.gpu.address in finished else card
            for card in self.cards(snapshot)
        ]
        others_tasks = {card.gpu.address for card in cards if card.task}.difference(own)
        busy = others_tasks and others_tasks & self._agent.tasks.surroundings.busy_cards(snapshot)

        def choose(card: Card) -> CardPlan:
            card = ordering.with_order(card, layout, snapshot, self._agent.runner.clock.time())
            return _wish(layout, card, snapshot, card.gpu.address in busy)

        wishes = side_by_side("layout", choose, cards)
        shapes = {wish.address: wish.wanted for wish in wishes if wish.wanted}
        of_guests = restoring.guests_holdings(snapshot, shapes)

        def plan_for(wish: CardPlan) -> CardPlan:
            if wish.state is not State.UNMANAGED:
                return wish
            holdings = [holding for holding in of_guests if holding.card == wish.address]
            plan = card_plan.plan_card(wish.card, wish.wanted, snapshot, holdings)
            try:
                if steps.BindVfio() in plan.steps:
                    binding.check_group(self._agent, plan.card.gpu)
                    if plan.target == plan.wanted:  # Else a guest has had the group before.
                        _check_group_is_wanted(plan.card.gpu, snapshot, shapes)
            except AgentError as error:
                return card_plan.refused(plan, error)
            return plan

        return self._with_nova(side_by_side("layout", plan_for, wishes), snapshot)

    def restart(self) -> Restart | None:
        """Return how the agent's restart of Nova stands, or None where the site restarts it."""
        return self._restart.read() if self._agent.settings.nova.managed_file else None

    def _with_nova(self, plans: list[CardPlan], snapshot: Snapshot) -> list[CardPlan]:
        """Hold back the cards whose change Nova has yet to follow."""
        context = AuditContext(snapshot, self._agent.settings.placement.builds_tree)
        restart = None if context.builds else self.restart()

        def may_await_nova(plan: CardPlan) -> bool:
            usage = snapshot.usage.cards[plan.address]
            # `unfence --force` ends the wait, by taking the fence away.
            if plan.card.record.awaits_nova and FENCE_SOURCE in (*usage.fences, *usage.tasks):
                return True
            return restart is not None and awaiting.is_unconfigured(plan, context)

        waiting = {plan.address for plan in plans if may_await_nova(plan)}
        if not waiting:
            return plans
        nova = process.describe(process.started(self._agent.sources.root), context.host.nova.config)
        return [
            awaiting.with_nova(plan, context, nova, restart) if plan.address in waiting else plan
            for plan in plans
        ]

    def _host_driver(self, gpu: Gpu) -> str | None:
        """Return the loaded driver on which the card can carry VFs and vGPUs."""
        candidates: list[str | None] = [*_VENDORS_DRIVERS.get(gpu.id.vendor, ())]
        if gpu.id.vendor != NVIDIA:
            state = self._agent.scanner.state
            former = state.bindings.get(gpu.address)
            last = state.history.card(gpu.address)
            candidates[:0] = (known.driver for known in (former, last) if known)
        drivers = Drivers(self._agent.machine)
        usable = (name for name in candidates if name and not is_passthrough_driver(name))
        return next(filter(drivers.is_loaded, usable), None)


def _wish(layout: Layout, card: Card, snapshot: Snapshot, is_busy: bool) -> CardPlan:
    """Return a plan that has only the card's wanted shape, or else why it has none."""
    unmanaged = CardPlan(card, None, State.UNMANAGED)
    ordered = ordering.shape_of(card.order) if card.order else None
    try:
        if is_busy:  # Its driver is not asked in the middle of a change.
            entry = selection.entry_for(layout, card.gpu, snapshot)
            wanted = ordered or (entry.shape if entry else None)
            return CardPlan(card, wanted, State.WAITING, "It is being changed.", is_busy=True)
        wanted = ordered or selection.shape_for(layout, card, snapshot)
    except NotReady as error:
        return replace(card_plan.waiting(unmanaged, str(error)), driver_is_late=True)
    except AgentError as error:
        return card_plan.refused(unmanaged, error)
    return replace(unmanaged, wanted=wanted)


def _check_group_is_wanted(
    gpu: Gpu, snapshot: Snapshot, shapes: Mapping[PciAddress, Shape]
) -> None:
    """Raise unless the layout passes through every card of the IOMMU group."""
    in_group = card_usage.group_of(snapshot.usage, gpu).cards
    if others := [card for card in in_group if shapes.get(card) != Shape(passthrough=True)]:
        cause = f"Its IOMMU group has {listed(others)}, which would go to VFIO too"
        raise Refused("SharedGroup", cause, "Pass all of them through, or none.")


def _defined_on(gpu: Gpu, defined: Iterable[Mdev]) -> tuple[Mdev, ...]:
    return tuple(m for m in defined if m.parent == gpu.address or gpu.could_have_vf(m.parent))
