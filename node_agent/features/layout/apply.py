"""Applies a layout to the host: it plans, acquires the cards that differ, and reshapes them."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.task import Task
from node_agent.agent.tasks import Batch
from node_agent.features.layout.actions import Actions
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import (
    FENCE_SOURCE,
    RESHAPING,
    VFS_BEFORE,
    Card,
    CardRecord,
    Layout,
    State,
    vgpus_on,
)
from node_agent.features.layout.policy import card_plan, nova_offer, remembering
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.features.layout.reshaping import Reshaping, change_of
from node_agent.features.layout.source import LayoutSource
from node_agent.model.errors import AgentError
from node_agent.model.outcome import Change
from node_agent.model.pci import PciAddress
from node_agent.policy.doctor.context import AuditContext
from node_agent.threads import side_by_side

_MAX_EMPTY_ROUNDS = 5
"""How many rounds may change no card before `apply` gives up on those that are ready."""

OnPlans = Callable[[list[CardPlan]], None]
"""It gets the cards' states before they are changed, and again once their fences are settled."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """Where a run has left the cards, and on which of them it has taken steps."""

    plans: list[CardPlan]
    attempted: frozenset[PciAddress] = frozenset()


class Applier:
    """Compares the host with one layout, and on request changes it."""

    def __init__(self, agent: Agent, layout: Layout, force: bool = False) -> None:
        self._agent = agent
        self._layout = layout
        self._force = force
        self._source = agent.part(LayoutSource)
        self._inspector = Inspector(agent)

    def compare(self) -> list[CardPlan]:
        return self._inspector.compare(self._layout, self._force)

    def is_settled(self, plans: Sequence[CardPlan], skip: Collection[PciAddress] = ()) -> bool:
        """Whether `apply` would neither change nor record anything."""
        reading = self._source.read()
        is_recorded = (
            remembering.record_plans(reading.record, plans, self._layout, reading.label)
            == reading.record
        )
        has_work = self._ready(plans, skip) or any(plan.stale_providers for plan in plans)
        return is_recorded and not (has_work or self.fence_changes(plans))

    def fence_changes(self, plans: Sequence[CardPlan]) -> dict[PciAddress, str | None]:
        if self._layout.is_stand_in:
            return {}
        return remembering.fence_changes(plans, self._layout.name, waiting_cards(self._agent))

    def apply(
        self, on_plans: OnPlans, result: Changes, skip: Collection[PciAddress] = ()
    ) -> Outcome:
        """Change the cards that differ and are free, except those in `skip`."""
        attempted: frozenset[PciAddress] = frozenset()
        empty_rounds = 0
        while True:
            outcome = self._apply_once(on_plans, result, {*skip, *attempted})
            attempted |= outcome.attempted
            if not outcome.attempted:
                empty_rounds += 1
            # A card's driver can come, or its guest leave, while the cards are acquired or changed.
            is_any_ready = self._ready(outcome.plans, {*skip, *attempted})
            if not is_any_ready or self._agent.dry_run or empty_rounds == _MAX_EMPTY_ROUNDS:
                return Outcome(outcome.plans, attempted)

    def _apply_once(
        self, on_plans: OnPlans, result: Changes, skip: Collection[PciAddress]
    ) -> Outcome:
        agent = self._agent
        # A program that a killed run has left behind may still be changing a card.
        with self._inspector.programs.using_driver(alone=True):
            snapshot = agent.scanner.scan(anew=False)
        cards = snapshot.usage.cards
        agent.tasks.close_out([a for a in cards if FENCE_SOURCE in cards[a].tasks], result)
        plans = self.without_stale_providers(self.compare())
        outcome = Outcome([self._if_permitted(plan) for plan in plans])
        self.remember(outcome.plans)
        on_plans(outcome.plans)
        if ready := self._ready(outcome.plans, skip):
            purposes = {plan.address: plan.purpose for plan in ready if plan.purpose}
            with agent.tasks.acquire_all(purposes, result, self._force) as batch:
                outcome = self._change(batch, outcome.plans)
                self.remember(outcome.plans)
        if fences := self.fence_changes(outcome.plans):
            agent.tasks.set_fences(RESHAPING, fences, result)
        on_plans(outcome.plans)
        if not (agent.is_service or snapshot.is_booting):
            # A command has no other way to publish the condition.
            agent.tasks.set_fences(RESHAPING, {}, result)
        return outcome

    def without_stale_providers(self, plans: list[CardPlan]) -> list[CardPlan]:
        """Empty the providers that Nova has left behind, and return the plans after that.

        They are not deleted, since a running Nova fails for minutes on a provider that is gone.
        """
        agent = self._agent
        stale = [uuid for plan in plans for uuid in plan.stale_providers]
        placement = agent.snapshot().placement
        root = placement.tree.root if placement and placement.tree else None
        if not (stale and root) or agent.dry_run:
            return plans
        agent.publishing.remove_stale_providers(root.uuid, stale, delete=False)
        agent.scanner.reread(allocations=True)
        return self.compare()

    def _ready(self, plans: Sequence[CardPlan], skip: Collection[PciAddress]) -> list[CardPlan]:
        """Return the plans to carry out. While Nova starts, a card only gets back what it had."""
        ready = [plan for plan in plans if plan.purpose and plan.address not in skip]
        restart = self._inspector.restart() if ready else None
        if restart and restart.stage.has_touched_nova:
            return [plan for plan in ready if not plan.is_new_shape]
        return ready

    def _change(self, batch: Batch, earlier: Sequence[CardPlan]) -> Outcome:
        """Reshape the acquired cards side by side, and return where that leaves every card."""
        agent = self._agent
        held_back = {
            plan.address: card_plan.held_back(plan, batch.refused[plan.address])
            for plan in earlier
            if plan.address in batch.refused
        }
        if not batch.tasks:
            return Outcome([held_back.get(plan.address, plan) for plan in earlier])
        # The guests were read anew behind the fence, and may need something else by now.
        plans = self._inspector.plans(self._layout, agent.snapshot(), own=batch.tasks)
        work = [
            (batch.tasks[plan.address], plan)
            for plan in plans
            if plan.address in batch.tasks and plan.purpose == batch.tasks[plan.address].purpose
        ]
        errors = side_by_side("layout", lambda pair: self._reshape(*pair), work)
        failures = {
            task.card: error for (task, _), error in zip(work, errors, strict=True) if error
        }
        attempted = frozenset(task.card for task, _ in work)
        snapshot = agent.scanner.scan(anew=False)
        after = self._inspector.plans(
            self._layout, snapshot, own=batch.tasks, finished=attempted - failures.keys()
        )
        after = [_with_failure(self._if_permitted(plan), failures) for plan in after]
        after = self._inspector.ask(after, snapshot, self._force, own=batch.tasks)
        after = [held_back.get(plan.address, plan) for plan in after]
        self._end_with_tasks(self.fence_changes(after), batch)
        return Outcome(after, attempted)

    def _reshape(self, task: Task, plan: CardPlan) -> str | None:
        """Take one card to its target, and return the failure if there is one."""
        card = plan.card
        vfs_before = card.vfs_before if task.is_resumed else len(card.gpu.vfs)
        task.begin({VFS_BEFORE: vfs_before})
        if plan.target is None:
            task.report("It has its shape, although its change had not ended.")
            return None
        record = _with_all_types(card)
        if plan.target == plan.wanted:
            record = replace(record, order=card.order)
        context = AuditContext(task.snapshot, self._agent.settings.placement.builds_tree)
        if plan.is_new_shape and nova_offer.has_nova(context):
            record = replace(record, awaits_nova=nova_offer.former(context, card.gpu, record))
        card = replace(card, record=record, task=task.record)
        self._save_record(task.card, card.record)
        reshaping = Reshaping(self._agent, self._inspector, card, plan.target)
        why = (
            f"for the layout {self._layout.name}"
            if plan.target == plan.wanted
            else "for its guests"
        )
        subject = f"The change to {plan.target}, {why},"
        try:
            reshaping.run(plan.steps)
        except AgentError as error:
            self._save_record(task.card, replace(reshaping.card.record, changed_at=time.time()))
            task.report(f"{subject} has failed. {error}")
            task.fail(str(error))
            return str(error)
        vgpus = tuple(vgpus_on(reshaping.card.gpu))
        record = replace(reshaping.card.record, vgpus=vgpus, changed_at=time.time())
        self._save_record(task.card, record)
        task.report(f"{subject} has succeeded.")
        return None

    def _end_with_tasks(self, fences: Mapping[PciAddress, str | None], batch: Batch) -> None:
        """Set and lift the waiting cards' fences in the write that ends their tasks."""
        now = time.time()
        for address in fences.keys() & batch.tasks.keys():
            batch.tasks[address].at_end(
                lambda card: card.fenced_for(FENCE_SOURCE, fences[card.address], now)
            )

    def _if_permitted(self, plan: CardPlan) -> CardPlan:
        try:
            if plan.steps:
                Actions(self._agent, self._inspector.programs, plan.card.gpu).check(plan.steps)
        except AgentError as error:
            return card_plan.refused(plan, error)
        return plan

    def remember(self, plans: Sequence[CardPlan]) -> None:
        if self._agent.dry_run:
            return
        label = self._source.read().label
        self._source.record.update(
            lambda record: remembering.record_plans(record, plans, self._layout, label)
        )

    def _save_record(self, address: PciAddress, card: CardRecord) -> None:
        self._source.record.update(lambda record: record.with_card(address, card))


def predicted_changes(plans: Sequence[CardPlan]) -> list[Change]:
    return [change_of(plan.card.gpu, step) for plan in plans for step in plan.steps]


def waiting_cards(agent: Agent) -> dict[PciAddress, str]:
    """Return why each card is fenced that waits for its holders to leave, or for Nova."""
    cards = agent.scanner.state.history.cards
    return {c.address: c.fences[FENCE_SOURCE].reason for c in cards if FENCE_SOURCE in c.fences}


def _with_failure(plan: CardPlan, failures: Mapping[PciAddress, str]) -> CardPlan:
    if plan.address not in failures:
        return plan
    return CardPlan(
        plan.card, plan.wanted, State.FAILED, failures[plan.address], nova_lag=plan.nova_lag
    )


def _with_all_types(card: Card) -> CardRecord:
    """Return the record with every type that the driver knows, which the change may hide."""
    try:
        return remembering.with_types(card, ask_driver=not card.gpu.mdev_types)
    except AgentError:
        return remembering.with_types(card)
