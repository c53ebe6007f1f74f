"""Cleans and repairs cards in the service, each on a thread of its own."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from node_agent.agent.agent import Agent
from node_agent.agent.parts import Reconciler
from node_agent.features.cleaning import cleaning, repair
from node_agent.features.cleaning.allocation_watch import AllocationWatch
from node_agent.features.cleaning.claim import on_card
from node_agent.features.cleaning.model import CardRecord
from node_agent.features.cleaning.outcome import Outcome
from node_agent.features.cleaning.policy import repairs
from node_agent.features.cleaning.probe import Probe
from node_agent.features.cleaning.settings import CleaningOptions
from node_agent.features.cleaning.state import BUSY, RecordFile
from node_agent.model.errors import AgentError
from node_agent.model.health import BY_CLEANING, BY_RESET, PENDING, Advice
from node_agent.model.history import Card
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.use import Stage
from node_agent.policy import reuse
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_FIRST_PAUSE = 0.25
_PATIENCE_SECONDS = 5.0
"""An obstacle is reported once it has lasted this long. Most are over sooner."""


@dataclass(frozen=True, slots=True)
class _Job:
    kind: str
    run: Callable[[], Outcome | None]


@dataclass(slots=True)
class _Delay:
    """A job that has been refused, and when to try it again."""

    kind: str
    holders: object
    since: float
    until: float = 0.0
    reported: str | None = None


class CleaningController(Reconciler):
    """Starts a job for each card that needs one. A job that hangs holds up only its own card."""

    fence_sources = (BY_CLEANING, BY_RESET)

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._records = RecordFile(agent.settings.state_path)
        self._trigger = Trigger()
        self._watch = AllocationWatch(agent)
        self._running: set[PciAddress] = set()
        self._delays: dict[PciAddress, _Delay] = {}
        self._is_stopping = False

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
            agent.observed.tree.subscribe(agent.wake.pull)
            self._watch.start()
            spawn("cleaning", self._run)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._trigger.pull()
        self._watch.on_snapshot(snapshot)

    def stop(self) -> None:
        self._is_stopping = True

    def _run(self) -> None:
        while True:
            waits = [each.until - time.monotonic() for each in list(self._delays.values())]
            self._trigger.wait(min((each for each in waits if each > 0), default=None))
            if self._is_stopping:
                return
            try:
                self._start_jobs()
            except AgentError as error:
                LOG.debug("No card is cleaned now. %s", error)  # The scan reports it.
            except Exception:
                LOG.exception("Looking for cards to clean failed unexpectedly")

    def _start_jobs(self) -> None:
        running = set(self._running)  # First, so that the state is newer than any job's end.
        snapshot, state = self._agent.current, self._agent.builder.stored
        if not (snapshot and state) or state.withdrawn or snapshot.lifecycle.decommission:
            return
        records = self._records.read().cards
        for card in (each for each in state.history.cards if each.address not in running):
            job = self._job_for(card, records.get(card.tag or "", CardRecord()), snapshot)
            holders = [each for each in snapshot.usage.holdings if each.card == card.address]
            delay = self._delays.get(card.address)
            if delay and not (job and (job.kind, holders) == (delay.kind, delay.holders)):
                del self._delays[card.address]
            elif delay and time.monotonic() < delay.until:
                continue
            if job:
                self._running.add(card.address)
                spawn("cleaning", functools.partial(self._work, card.address, job, holders))

    def _job_for(self, card: Card, record: CardRecord, snapshot: Snapshot) -> _Job | None:
        agent, address, verdict = self._agent, card.address, snapshot.health.gpus.get(card.address)
        limit = agent.settings.of(CleaningOptions).repair_attempts
        if verdict is None or (verdict.fence and verdict.fence.effect == PENDING):
            return None
        if BY_RESET in card.by_work:
            finish = functools.partial(repair.finish, agent, address)
            return None if record.needs_person else _Job("restore", finish)
        if verdict.advice is Advice.RESET and limit and card.hold and card.hold.enforced:
            boot = snapshot.host.signals.boot
            step, why = repairs.next_step(card, record.attempts, boot, limit, time.time())
            if step is not Advice.RESET:
                return _Job("advice", functools.partial(repair.give_up, agent, card, step, why))
            # A card that a person has fenced may be open on the bench.
            is_kept = card.by_command or card.by_annotation
            return None if is_kept else _Job("repair", lambda: repair.reset(agent, address))
        if verdict.advice or address in snapshot.health.silent or card.use is None:
            return None
        if card.use.stage is Stage.WAITING:
            return _Job("cleaning", lambda: cleaning.clean(agent, address))
        is_new = record.rom is None and not (card.use.is_dirty or card.is_fenced)
        if is_new and snapshot.usage.is_cleaned(address) and Probe(agent, address, card.id).has_rom:
            return _Job("reading of the ROM", lambda: cleaning.read_first_rom(agent, address))
        return None

    def _work(self, address: PciAddress, job: _Job, holders: object) -> None:
        try:
            if (outcome := job.run()) and outcome.message:
                self._counter.labels(job.kind, "passed" if outcome.passed else "failed").inc()
                LOG.log(logging.INFO if outcome.passed else logging.WARNING, "%s", outcome.message)
            self._delays.pop(address, None)
        except AgentError as error:
            self._put_off(address, job, holders, error)
        except Exception as error:
            LOG.exception("The %s of %s failed unexpectedly", job.kind, address)
            self._put_off(address, job, holders, AgentError("Unexpected", repr(error), ""))
        finally:
            self._running.discard(address)
            self._trigger.pull()

    def _put_off(self, address: PciAddress, job: _Job, holders: object, error: AgentError) -> None:
        now = time.monotonic()
        delay = self._delays.setdefault(address, _Delay(job.kind, holders, now))
        waited = now - delay.since
        delay.until = now + min(max(waited, _FIRST_PAUSE), self._agent.settings.discovery.interval)
        if waited < _PATIENCE_SECONDS or error.reason == BUSY or str(error) == delay.reported:
            return
        delay.reported = str(error)
        LOG.warning("The %s of %s waits. %s", job.kind, address, error)

        def with_note(card: Card) -> Card:
            if card.use and card.use.stage is Stage.WAITING:
                return reuse.with_use(card, replace(card.use, note=one_line(str(error))))
            return card

        with contextlib.suppress(AgentError):
            self._agent.scan(on_card(address, with_note), anew=False)
