"""Keeps the host in its layout, and reports that as the condition GPULayoutApplied."""

import logging
import time
from collections.abc import Sequence

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.features.layout.apply import Applier
from node_agent.features.layout.model import FENCE_SOURCE, Layout, Shape, State
from node_agent.features.layout.policy import describing
from node_agent.features.layout.policy.outlook import Outlook
from node_agent.features.layout.settings import LayoutOptions
from node_agent.features.layout.source import LayoutSource, Reading
from node_agent.model.errors import AgentError
from node_agent.model.hypervisor import LAYOUT_APPLIED, StatusPart
from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.threads import Trigger, spawn

LOG = logging.getLogger(__name__)

_RETRY_SECONDS = 10.0
_LONGEST_PAUSE = 3600.0


class LayoutController(Reconciler):
    """Looks at the cards whenever they, their holders or the layout change, and at each resync."""

    fence_sources = (FENCE_SOURCE,)

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._source = agent.part(LayoutSource)
        self._trigger = Trigger()
        self._verdict: Verdict | None = None
        self._inputs: object = None
        self._resyncs = 0
        self._is_stopping = False
        self._failures: dict[PciAddress, tuple[Shape | None, float, float]] = {}
        """For each failed card: its shape then, the pause, and the time of the next attempt."""

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        return StatusPart(conditions={LAYOUT_APPLIED: self._verdict})

    def note(self, layout: Layout, outlooks: Sequence[Outlook]) -> None:
        """Make these the states that the condition reports."""
        self._set(describing.verdict(layout.name, outlooks))

    def sync(self, result: Changes) -> None:
        """Report the layout. Only `layout apply` and the running service change cards."""
        if self._agent.is_service:
            self.on_resync()
            return
        try:
            layout = self._source.read().require()
            self.note(layout, Applier(self._agent, layout).look())
        except AgentError as error:
            self._set(Verdict.from_error(error))

    def start(self) -> None:
        self._agent.observed.hypervisor.subscribe(self._on_hypervisor)
        spawn("layout", self._run)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._trigger.pull()

    def on_resync(self) -> None:
        self._resyncs += 1
        self._trigger.pull()

    def stop(self) -> None:
        self._is_stopping = True

    def _on_hypervisor(self) -> None:
        facts, snapshot = self._agent.observed.hypervisor.value, self._agent.current
        reading = snapshot.host.reading(Reading) if snapshot else None
        if facts and reading and facts.layout != reading.label:
            self._agent.wake.pull()

    def _run(self) -> None:
        settings, pause = self._agent.settings, None
        if settings.kubernetes.enabled and not settings.of(LayoutOptions).name:
            self._agent.observed.hypervisor.tried.wait(settings.kubernetes.timeout)
        while not self._is_stopping:
            if not self._trigger.wait(pause):
                self._inputs = None
            try:
                pause = self._pass(pause)
            except AgentError as error:
                pause = _RETRY_SECONDS
                if error.reason != Reason.OPERATION_IN_PROGRESS:
                    self._set(Verdict.from_error(error))
            except Exception:
                LOG.exception("Applying the layout failed unexpectedly")

    def _pass(self, pause: float | None) -> float | None:
        """Return how soon to look again without any event."""
        agent, snapshot, reading = self._agent, self._agent.current, self._source.read()
        if snapshot is None or snapshot.host.sysfs_problem:
            return None
        holding = {address for address, gpu in snapshot.health.gpus.items() if gpu.fence_holds}
        inputs = (reading, snapshot.host.gpus, snapshot.usage, holding, self._resyncs)
        if inputs == self._inputs:
            return pause
        self._inputs = inputs
        if reading.layout is None or snapshot.lifecycle.decommission:
            reason, message = reading.problem or ("Decommissioned", "The host is decommissioned.")
            self._set(Verdict(False, reason, message))
            return None
        layout = reading.layout
        found = Applier(agent, layout).look()
        applier = Applier(agent, layout, self._resting(found))
        if agent.dry_run or applier.is_settled(found):
            self.note(layout, found)
        else:
            outcome = applier.apply(lambda outlooks: self.note(layout, outlooks))
            found = outcome.outlooks
            self._count_failures(found, outcome.attempted)
        return _RETRY_SECONDS if any(each.driver_is_late for each in found) else None

    def _resting(self, found: Sequence[Outlook]) -> set[PciAddress]:
        """Return the cards that have failed too lately to be tried again with the same shape."""
        wanted = {e.card.gpu.address: e.wanted for e in found if e.state is State.FAILED}
        self._failures = {a: f for a, f in self._failures.items() if wanted.get(a) == f[0]}
        return {a for a, (_, _, due) in self._failures.items() if time.monotonic() < due}

    def _count_failures(self, found: Sequence[Outlook], attempted: set[PciAddress]) -> None:
        for each in found:
            address = each.card.gpu.address
            if each.state is State.FAILED and address in attempted:
                last = self._failures.get(address)
                first = self._agent.settings.discovery.interval / 2
                pause = min(2 * last[1], _LONGEST_PAUSE) if last else first
                self._failures[address] = each.wanted, pause, time.monotonic() + pause

    def _set(self, verdict: Verdict) -> None:
        earlier, self._verdict = self._verdict, verdict
        if verdict != earlier and self._agent.is_service:
            LOG.log(logging.INFO if verdict.ok else logging.WARNING, "%s", verdict.message)
            self._agent.publishing.status_has_changed()
