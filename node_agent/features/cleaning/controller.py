"""Cleans and repairs cards in the service, with one controller for each card."""

import contextlib
import enum
import functools
import logging
from collections.abc import Collection
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.features.cleaning import cleaning, repair, state
from node_agent.features.cleaning.allocation_watch import AllocationWatch
from node_agent.features.cleaning.outcome import Outcome
from node_agent.features.cleaning.policy import repairs
from node_agent.features.cleaning.probe import Probe
from node_agent.features.cleaning.settings import FENCE_SOURCE, CleaningOptions
from node_agent.model.errors import AgentError
from node_agent.model.health import BY_ANNOTATION, BY_CLEANING, BY_COMMAND, PENDING, Advice
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.provider import NOT_READ_YET
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import TaskStage
from node_agent.model.text import one_line
from node_agent.model.use import Stage
from node_agent.policy import reuse

LOG = logging.getLogger(__name__)

_QUIET_SECONDS = 5.0
"""An obstacle is reported once it has lasted this long. Most are over sooner."""


class _Job(enum.StrEnum):
    """What a card needs next. The value is its name in the log and in the metric."""

    CLEANING = "cleaning"
    REPAIR = "repair"
    ADVICE = "advice"
    FIRST_READING = "first reading"


class CleaningController(Reconciler):
    """Works out each card's next job, and does it. A job that hangs holds up only its own card."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._watch = AllocationWatch(agent)
        self._last_jobs: dict[PciAddress, _Job] = {}
        self._reported: dict[PciAddress, str] = {}

    def fence_sources(self) -> Collection[str]:
        return BY_CLEANING, FENCE_SOURCE

    def start(self) -> None:
        from prometheus_client import Counter

        agent = self._agent
        self._counter = Counter(
            "node_agent_gpu_resets",
            "The service's cleanings and repairs.",
            ["kind", "result"],
            registry=agent.metrics.registry,
        )
        if not agent.dry_run:
            agent.observed.tree.subscribe(lambda: agent.scanner.requests.for_source("placement"))

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if self._agent.dry_run:
            return
        self._watch.on_snapshot(snapshot)
        for card in self._agent.scanner.state.history.cards:
            if job := self._job_for(card, snapshot):
                address = card.address
                controller = self._agent.runner.controller(
                    f"cleaning of {address}",
                    functools.partial(self._reconcile, address),
                    functools.partial(self._on_refusal, address),
                )
                holders = [held for held in snapshot.usage.holdings if held.card == address]
                controller.observe((job, holders))
                controller.wake()

    def _job_for(self, card: Card, snapshot: Snapshot) -> _Job | None:
        verdict = snapshot.health.gpus.get(card.address)
        if verdict is None or snapshot.is_withdrawn or snapshot.lifecycle.decommission:
            return None
        fence_is_published = not (verdict.fence and verdict.fence.effect == PENDING)
        if not fence_is_published or snapshot.placement_error is NOT_READ_YET:
            return None
        earlier_task = card.tasks.get(FENCE_SOURCE)
        will_retry = bool(card.use and card.use.retry_at is not None)
        if earlier_task and earlier_task.is_fence:
            # A cleaning that could not restore the card is tried again like any that has failed.
            has_failed = earlier_task.stage is TaskStage.FAILED and not verdict.advice
            return _Job.CLEANING if has_failed and will_retry else None
        may_repair = self._options.repair_attempts and card.hold and card.hold.enforced
        if verdict.advice is Advice.RESET and may_repair:
            if self._next_step(card, snapshot)[0] is not Advice.RESET:
                return _Job.ADVICE
            # A card that a person has fenced may be open on the bench.
            return None if card.fences.keys() & {BY_COMMAND, BY_ANNOTATION} else _Job.REPAIR
        if verdict.advice or card.address in snapshot.health.silent or card.use is None:
            return None
        if card.use.stage is Stage.WAITING or will_retry:
            return _Job.CLEANING
        return _Job.FIRST_READING if self._needs_first_reading(card, snapshot) else None

    def _needs_first_reading(self, card: Card, snapshot: Snapshot) -> bool:
        if card.is_fenced or not (card.use and card.use.stage is Stage.CLEAN):
            return False
        is_new = snapshot.usage.is_cleaned(card.address) and state.record_of(card).rom is None
        return is_new and Probe(self._agent, card.address, card.id).has_baseline

    def _next_step(self, card: Card, snapshot: Snapshot) -> tuple[Advice, str]:
        attempts = state.record_of(card).attempts
        boot = snapshot.host.signals.boot
        now = self._agent.runner.clock.time()
        return repairs.next_step(card, attempts, boot, self._options.repair_attempts, now)

    @property
    def _options(self) -> CleaningOptions:
        return self._agent.settings.of(CleaningOptions)

    def _reconcile(self, address: PciAddress) -> Requeue:
        snapshot = self._agent.scanner.current
        card = self._agent.scanner.state.history.card(address)
        if not (snapshot and card and (job := self._job_for(card, snapshot))):
            return DONE
        now = self._agent.runner.clock.time()
        if job is _Job.CLEANING and card.use and card.use.retry_at and card.use.retry_at > now:
            return card.use.retry_at - now
        self._last_jobs[address] = job
        outcome = self._do(job, card, snapshot)
        self._reported.pop(address, None)
        if outcome and outcome.message:
            self._counter.labels(job, "passed" if outcome.passed else "failed").inc()
            LOG.log(logging.INFO if outcome.passed else logging.WARNING, "%s", outcome.message)
        return DONE

    def _do(self, job: _Job, card: Card, snapshot: Snapshot) -> Outcome | None:
        if job is _Job.CLEANING:
            return cleaning.clean(self._agent, card.address)
        if job is _Job.REPAIR:
            return repair.reset(self._agent, card.address)
        if job is _Job.ADVICE:
            repair.give_up(self._agent, card, *self._next_step(card, snapshot))
        else:
            cleaning.read_baseline(self._agent, card.address)
        return None

    def _on_refusal(self, address: PciAddress, error: AgentError, seconds: float) -> None:
        """Log an obstacle that lasts, and show it in the fence of a card that waits."""
        is_news = str(error) != self._reported.get(address)
        if seconds < _QUIET_SECONDS or error.reason == Reason.CARD_BUSY or not is_news:
            return
        self._reported[address] = str(error)
        job = self._last_jobs.get(address, _Job.CLEANING)
        LOG.warning("The %s of %s waits. %s", job, address, error)

        def with_note(card: Card) -> Card:
            if card.use and card.use.stage is Stage.WAITING:
                return reuse.with_use(card, replace(card.use, note=one_line(str(error))))
            return card

        with contextlib.suppress(AgentError):
            self._agent.scanner.amend({address: with_note})
            self._agent.scanner.reread()
