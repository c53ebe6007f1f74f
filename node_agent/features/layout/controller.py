"""Keeps the host in its layout, and reports that as the condition GPULayoutApplied."""

import functools
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.documents import to_json
from node_agent.features.layout.apply import Applier, Outcome, waiting_cards
from node_agent.features.layout.model import (
    FENCE_SOURCE,
    LAYOUT_LABEL,
    NO_LAYOUT,
    RESHAPING,
    Layout,
    RestartStage,
    Shape,
    State,
)
from node_agent.features.layout.policy import describing, named_types, ordering
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.features.layout.restarter import Restarter
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.source import LayoutSource, Reading, takes_orders
from node_agent.model.errors import AgentError
from node_agent.model.finding import Code
from node_agent.model.hypervisor import LAYOUT_APPLIED, SHAPES_ANNOTATION, StatusPart
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.model.provider import without_generations
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import TaskStage
from node_agent.policy import orders
from node_agent.status import Reshapable

LOG = logging.getLogger(__name__)

_LABEL_POLL_SECONDS = 0.05
_LATE_DRIVER_SECONDS = 10.0
_BUSY_SECONDS = 1.0
_LONGEST_REST = 3600.0


@dataclass(frozen=True, slots=True)
class _Rest:
    """The pause after a card has failed to take a shape."""

    shape: Shape | None
    seconds: float
    ends_at: float


class LayoutController(Reconciler):
    """Compares the cards whenever they, their holders or the layout change, and at each resync."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clock = agent.runner.clock
        self._source = agent.part(LayoutSource)
        self._controller = agent.runner.controller("layout", self._reconcile, self._on_error)
        self._verdict: Verdict | None = None
        self._reshapable: Reshapable | None = None
        self._rests: dict[PciAddress, _Rest] = {}
        self._label_deadline = 0.0

    @functools.cached_property
    def restarter(self) -> Restarter:
        return Restarter(self._agent)

    def fence_sources(self) -> Collection[str]:
        return (FENCE_SOURCE,) if self._source.read().layout else ()

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        conditions = {LAYOUT_APPLIED: self._verdict}
        reading = snapshot.host.reading(Reading)
        named = named_types.of_host(reading.layouts, reading.record, snapshot) if reading else []
        fields: Json = {"layoutTypes": to_json(named)} if named else {}
        is_manageable = all(f.code is not Code.NOVA_NOT_MANAGEABLE for f in snapshot.findings)
        if reading and reading.layout and takes_orders(self._agent.settings) and is_manageable:
            # A service that has just started keeps what it has published until it knows better.
            known = to_json(self._reshapable) if self._reshapable else published.get("reshapable")
            fields |= {"reshapable": known} if known else {}
        return StatusPart(fields, conditions)

    def annotations(self) -> Mapping[str, str]:
        if self._agent.settings.kubernetes.enabled:
            return {}
        text = orders.write(self._source.orders.read().orders)
        return {SHAPES_ANNOTATION: text} if text else {}

    def note(self, layout: Layout, plans: Sequence[CardPlan]) -> None:
        """Make these the states that the condition reports."""
        snapshot = self._agent.snapshot()
        if takes_orders(self._agent.settings) and not layout.is_stand_in:
            earlier, self._reshapable = self._reshapable, ordering.reshapable(plans, snapshot)
            if self._agent.is_service and earlier != self._reshapable:
                self._agent.publishing.status_has_changed()
        if layout.is_stand_in or self._only_awaits_other_tasks(plans, snapshot):
            return
        stage = self.restarter.read().stage
        verdict = describing.verdict(layout, plans, snapshot, stage)
        has_shapes = all(plan.is_in_layout or plan.only_awaits_nova for plan in plans)
        is_waiting = verdict.reason == State.WAITING.title()
        self._set(verdict, is_waiting and has_shapes and stage is not RestartStage.BUSY)

    def _only_awaits_other_tasks(self, plans: Sequence[CardPlan], snapshot: Snapshot) -> bool:
        """Whether the layout was applied, and only a reset or the like has undone it for now."""
        waiting = [plan for plan in plans if plan.state not in (State.APPLIED, State.UNMANAGED)]

        def awaits_other_task(plan: CardPlan) -> bool:
            tasks = snapshot.usage.cards[plan.address].tasks
            is_running = any(task.stage is not TaskStage.FAILED for task in tasks.values())
            # A task that began while the plan was being made shows there as a late driver.
            is_busy = plan.is_busy or (plan.driver_is_late and is_running)
            return is_busy and FENCE_SOURCE not in tasks

        was_applied = bool(self._verdict and self._verdict.ok)
        return was_applied and bool(waiting) and all(map(awaits_other_task, waiting))

    def sync(self, result: Changes) -> None:
        """Report the layout, remember the vGPUs, and release the cards that no longer wait.

        Only `layout apply` and the running service change cards, or begin a restart of Nova.
        """
        if self._agent.is_service:
            self.on_resync()
            return
        reading = self._source.read()
        layout = reading.layout or NO_LAYOUT
        try:
            self._finish_restart(layout)
            applier = Applier(self._agent, layout)
            plans = applier.without_stale_providers(applier.compare())
            applier.remember(plans)
            if reading.layout is None:
                self._go_without_layout(reading, result)
            fences = applier.fence_changes(plans)
            self._release([card for card, reason in fences.items() if reason is None], result)
            self.note(layout, plans)
        except AgentError as error:
            self._set(Verdict.from_error(error))

    def _finish_restart(self, layout: Layout) -> None:
        while not self._agent.dry_run and self.restarter.read().stage.is_closed:
            time.sleep(self.restarter.advance(layout, [], may_begin=False) or 0)

    def start(self) -> None:
        settings = self._agent.settings
        if settings.kubernetes.enabled and not settings.of(LayoutOptions).name:
            self._label_deadline = self._clock.monotonic() + settings.kubernetes.timeout
        self._agent.observed.hypervisor.subscribe(self._on_hypervisor)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        holding = {address for address, gpu in snapshot.health.gpus.items() if gpu.fence_holds}
        is_any_waiting = any(FENCE_SOURCE in card.fences for card in snapshot.usage.cards.values())
        host = snapshot.host
        root = (
            snapshot.placement.tree.root if snapshot.placement and snapshot.placement.tree else None
        )
        self._controller.observe(
            (
                host.reading(Reading),
                host.gpus,
                host.nova,
                snapshot.usage,
                snapshot.is_withdrawn,
                root and root.traits,
                holding,
                is_any_waiting and without_generations(snapshot.placement),
            )
        )

    def on_resync(self) -> None:
        self._controller.wake()

    def _on_hypervisor(self) -> None:
        facts = self._agent.observed.hypervisor.value
        snapshot = self._agent.scanner.current
        reading = snapshot.host.reading(Reading) if snapshot else None
        if not (facts and reading):
            return
        is_relabelled = (facts.labels.get(LAYOUT_LABEL) or None) != reading.label
        has_news = reading.layout and reading.layout.orders != orders.read(facts.shapes_annotation)
        if is_relabelled or (has_news and takes_orders(self._agent.settings)):
            self._agent.scanner.requests.for_whole_host()

    def _reconcile(self) -> Requeue:
        agent = self._agent
        snapshot = agent.scanner.current
        if snapshot is None or snapshot.host.sysfs_problem:
            return DONE
        has_asked_for_label = agent.observed.hypervisor.tried.is_set()
        if not has_asked_for_label and self._clock.monotonic() < self._label_deadline:
            return _LABEL_POLL_SECONDS
        reading = self._source.read()
        result = Changes.none(agent.dry_run)  # The publishers report their own failures.
        if reading.layout is None:
            self._go_without_layout(reading, result)
        layout = reading.layout or NO_LAYOUT
        if snapshot.lifecycle.decommission:
            self._set(Verdict(False, "Decommissioned", "The host is decommissioned."))
            return DONE if agent.dry_run else self.restarter.advance(layout, [])
        before = self.restarter.read()
        applier = Applier(agent, layout)
        plans = applier.compare()
        resting = self._resting(plans)
        if agent.dry_run or applier.is_settled(plans, resting):
            self.note(layout, plans)
        else:
            outcome = applier.apply(lambda plans: self.note(layout, plans), result, resting)
            self._rest_after_failures(outcome)
            plans = outcome.plans
            if reading.layout is None:
                self._go_without_layout(reading, result)
        if agent.dry_run:
            return self._next_attempt(plans)
        next_step = self.restarter.advance(layout, plans)
        if self.restarter.read() != before:
            agent.scanner.requests.for_whole_host()  # The findings tell how it stands.
            return 0
        waits = (next_step, self._next_attempt(plans))
        return min((seconds for seconds in waits if seconds is not None), default=DONE)

    def _go_without_layout(self, reading: Reading, result: Changes) -> None:
        """Report why there is no layout. Unless the file is at fault, no card waits to be empty."""
        assert reading.problem
        self._set(Verdict(False, reading.problem.reason, reading.problem.message))
        if not (reading.problem.is_in_file or self._agent.dry_run):
            record = self._source.record.update(lambda old: replace(old, label=reading.label))
            reshaped = {address for address, card in record.cards.items() if card.awaits_nova}
            self._release(waiting_cards(self._agent).keys() - reshaped, result)

    def _release(self, cards: Collection[PciAddress], result: Changes) -> None:
        if cards and not self._agent.dry_run:
            self._agent.tasks.set_fences(RESHAPING, dict.fromkeys(cards), result)

    def _resting(self, plans: Sequence[CardPlan]) -> set[PciAddress]:
        """Return the cards that have failed too lately to be tried again with the same shape."""
        for plan in plans:
            rest = self._rests.get(plan.address)
            if rest and (rest.shape != plan.wanted or not plan.card.is_half_changed):
                del self._rests[plan.address]
        now = self._clock.monotonic()
        return {address for address, rest in self._rests.items() if now < rest.ends_at}

    def _rest_after_failures(self, outcome: Outcome) -> None:
        for plan in outcome.plans:
            if plan.state is State.FAILED and plan.address in outcome.attempted:
                seconds = self._agent.settings.discovery.interval / 2
                if last := self._rests.get(plan.address):
                    seconds = min(2 * last.seconds, _LONGEST_REST)
                ends_at = self._clock.monotonic() + seconds
                self._rests[plan.address] = _Rest(plan.wanted, seconds, ends_at)

    def _next_attempt(self, plans: Sequence[CardPlan]) -> Requeue:
        """Return when to compare again for the sake of something that sends no event."""
        now = self._clock.monotonic()
        waits = [rest.ends_at - now for rest in self._rests.values() if rest.ends_at > now]
        if any(plan.driver_is_late for plan in plans):
            waits.append(_LATE_DRIVER_SECONDS)
        if any(plan.is_busy for plan in plans):
            waits.append(_BUSY_SECONDS)
        return min(waits, default=DONE)

    def _on_error(self, error: AgentError, _: float) -> None:
        self._set(Verdict.from_error(error))

    def _set(self, verdict: Verdict, is_in_course: bool = False) -> None:
        """`is_in_course` says that it only shows a change on its usual way."""
        has_changed = verdict != self._verdict
        self._verdict = verdict
        if has_changed and self._agent.is_service:
            is_expected = verdict.ok or is_in_course
            LOG.log(logging.INFO if is_expected else logging.WARNING, "%s", verdict.message)
            self._agent.publishing.status_has_changed()
