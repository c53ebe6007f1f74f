"""Manages the fabric for an Agent. In the service it also polls Fabric Manager."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.features.fabric import hook, housekeeping, partitions
from node_agent.features.fabric.documents import Partitions
from node_agent.features.fabric.fmpm import Fmpm
from node_agent.features.fabric.manager import Manager, program
from node_agent.features.fabric.model import Board, FabricView
from node_agent.features.fabric.partitions import PartitionCommands
from node_agent.features.fabric.policy import facts as fabric_facts
from node_agent.features.fabric.policy import report
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Session
from node_agent.features.fabric.settings import READY, FabricOptions
from node_agent.features.fabric.state import LEDGER_FILE, FabricFiles
from node_agent.host import folders
from node_agent.model.errors import AgentError, BadInput, Unreachable
from node_agent.model.hypervisor import StatusPart
from node_agent.model.outcome import Verdict
from node_agent.model.plain_json import Json, known
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.surroundings import Links
from node_agent.model.text import one_line
from node_agent.threads import Latest

LOG = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
"""The pause after a failure. A restarted Fabric Manager serves no guest until it has its list."""


class FabricController(Reconciler):
    """Keeps the latest view of the fabric, deactivates idle partitions and retries failed ones."""

    def __init__(self, agent: Agent) -> None:
        self.view: Latest[FabricView] = Latest()
        self._agent = agent
        self._controller = agent.runner.controller("fabric", self._poll)
        self._ledger_watch = agent.runner.controller("fabric's ledger", self._compare_ledger)
        self._last_facts: Facts | None = None
        self._last_verdict: Verdict | None = None
        self._count_call: Callable[[str, bool, float], None] = lambda *_: None

    @cached_property
    def manager(self) -> Manager:
        options = self._options
        client = Fmpm(
            program(self._agent.settings),
            options.address,
            options.timeout,
            lambda *run: self._count_call(*run),
        )
        return Manager(self._agent, client, self._after_session)

    @property
    def commands(self) -> PartitionCommands:
        return PartitionCommands(self._agent, self.manager, self.facts)

    def facts(self, anew: bool = False) -> Facts:
        """Return the host's facts. Only those read `anew` can prove that a holder has gone."""
        began = time.time()
        if anew or self._agent.scanner.current is None:
            return replace(fabric_facts.of(self._agent.scanner.reread(holders=True)), read_at=began)
        return fabric_facts.of(self._agent.snapshot())

    def partitions(self) -> Partitions:
        """List the partitions. The service answers from its view unless that has a problem."""
        view = self.view.value
        if view and view.listing and not view.problem:
            return partitions.describe(view, self.facts())
        return self.commands.partitions()

    def read_board(self) -> Board:
        """Ask Fabric Manager for the board, or return the saved one if it does not answer."""
        with self.manager.session(self.facts(), self._agent.changes.report) as session:
            try:
                session.connect(may_resume=False)
            except AgentError:
                if session.listing or not session.board.modules:
                    raise
        return session.board

    def read_links(self, snapshot: Snapshot) -> Links:
        """Ask Fabric Manager which GPUs are in partitions, whoever has activated those."""
        facts = fabric_facts.of(snapshot)
        try:
            with self.manager.session(facts, self._agent.changes.report) as session:
                session.connect(may_resume=False)
        except AgentError as error:
            board = snapshot.host.reading(Board)
            return Links(unknown=dict.fromkeys(board.modules if board else facts.gpus, error))
        return report.links(session.view, facts)

    def run_hook(self, operation: str, xml: str) -> None:
        """Run libvirt's hook on the current snapshot, since a scan could wait for libvirt."""
        if operation not in hook.STEPS:
            raise BadInput("NotFound", f"The hook has no operation {one_line(operation, 40)}", "")
        guest = hook.parse(xml)
        if (snapshot := self._agent.scanner.current) is None:
            raise Unreachable("NotReady", "The host has not been read yet", "Try again.")
        if facts := hook.facts_if_on_board(snapshot.host, snapshot.host.reading(Board), guest):
            hook.STEPS[operation](self.manager, facts, guest, self._agent.changes.report)

    def status(self, snapshot: Snapshot, published: Json) -> StatusPart:
        """Return the partitions' status. The published one stays until Fabric Manager is asked."""
        if (view := self.view.value) is None:
            return StatusPart(known(partitions=published.get("partitions")), {READY: None})
        facts = fabric_facts.of(snapshot)
        return StatusPart(
            {"partitions": report.partitions(view, facts)}, {READY: report.verdict(view, facts)}
        )

    def sync(self, result: Changes) -> None:
        result.attempt(lambda: result.fail(*self._reconcile(self.facts())))
        result.warnings += self.view.value.notes if self.view.value else ()

    def release(self) -> None:
        self.commands.release_all()

    def start(self) -> None:
        from node_agent.features.fabric.metrics import FabricMetrics

        agent = self._agent
        files = FabricFiles(agent.settings.state_path)
        self._count_call = FabricMetrics(agent.metrics.registry, files, self._latest).count_call
        self.view.subscribe(self._on_view)
        if not agent.dry_run:
            folders.follow(agent.settings.state_path, LEDGER_FILE.__eq__, self._ledger_watch.wake)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        self._last_facts = fabric_facts.of(snapshot)
        self._controller.observe(self._last_facts)

    def on_resync(self) -> None:
        self._controller.wake()

    @property
    def _options(self) -> FabricOptions:
        return self._agent.settings.of(FabricOptions)

    def _latest(self) -> tuple[FabricView, Facts] | None:
        view, facts = self.view.value, self._last_facts
        return (view, facts) if view and facts else None

    def _on_view(self) -> None:
        self._agent.publishing.status_has_changed()
        board, snapshot = self.view.wait().board, self._agent.scanner.current
        if board.modules and not (snapshot and snapshot.host.reading(Board) == board):
            self._agent.scanner.requests.for_source("fabric")

    def _after_session(self, session: Session) -> None:
        """Update the view from a session. One from the API or the kubelet may also set a timer."""
        view, last = session.view, self.view.value
        in_own_thread = self._controller.is_calling or not self._agent.is_service
        if last and not in_own_thread:
            # A hook knows no holders, and may not even have asked Fabric Manager.
            asked = view.listing or view.problem
            view = replace(view if asked else last, claims=view.claims, notes=last.notes)
        self.view.set(view)
        if session.listing and not in_own_thread:
            for due_at in _due_times(session):
                self._controller.wake(max(due_at - session.reconciler.now, 0))

    def _compare_ledger(self) -> Requeue:
        """Poll Fabric Manager if another process has changed the ledger's claims."""
        view = self.view.value
        if view is None or self.manager.recorded_claims() != view.claims:
            self._controller.wake()
        return DONE

    def _poll(self) -> Requeue:
        if self._last_facts is None:
            return DONE
        try:
            self._reconcile(self.facts())  # The claims record any failures.
        except AgentError as error:
            self._report_verdict(Verdict.from_error(error), reachable=False)
            return min(_RETRY_SECONDS, self._options.interval)
        self._report_verdict(report.verdict(self.view.wait(), self.facts()), reachable=True)
        return self._options.interval

    def _reconcile(self, facts: Facts) -> list[AgentError]:
        with self.manager.session(facts, self._agent.changes.report) as session:
            session.connect()
            errors = housekeeping.run(session)
        reconciler = session.reconciler
        if reconciler.wants_reading(session.claims):
            return errors + self._reconcile(self.facts(anew=True))
        # An overdue claim sets no timer: it waits for an event, such as a process closing a GPU.
        for due_at in _due_times(session):
            if due_at > reconciler.now:
                self._controller.wake(due_at - reconciler.now)
        return errors

    def _report_verdict(self, verdict: Verdict, reachable: bool) -> None:
        self._agent.metrics.count_source("fabric_manager", reachable)
        if verdict != self._last_verdict:
            level = logging.INFO if verdict.reason == Reason.READY else logging.WARNING
            LOG.log(level, "fabric: %s", verdict.message)
        self._last_verdict = verdict


def _due_times(session: Session) -> list[float]:
    return list(filter(None, map(session.reconciler.due_at, session.claims.values())))
