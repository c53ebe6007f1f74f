"""Restarts nova-compute with the options that the cards need, and loses no build to that.

Each stage is recorded before it begins and can be repeated, so whoever comes next finishes it.
"""

import logging
import random
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.runner import DONE, Requeue
from node_agent.control import programs
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import Layout, Restart, RestartStage, State
from node_agent.features.layout.nova import conf_file, places, process
from node_agent.features.layout.nova.closing import Closing
from node_agent.features.layout.nova.quiet import Watch
from node_agent.features.layout.policy import awaiting, nova_offer
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.features.layout.state import restart_file
from node_agent.host import processes
from node_agent.host.nova import log
from node_agent.model.errors import AgentError, Refused, Unreachable
from node_agent.model.outcome import Change
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import listed
from node_agent.policy.doctor import settling
from node_agent.policy.doctor.context import AuditContext
from node_agent.state import locks
from node_agent.threads import start

LOG = logging.getLogger(__name__)

SYSTEM = "nova"
_POLL_SECONDS = 1.0
_LONGEST_PAUSE = 60.0
_START_SECONDS = 60.0
"""After an undo, nothing in Placement shows that Nova is back. The host stays closed so long."""
_OUTPUT_BYTES = 4096
_HANDED_OVER = {
    RestartStage.NOVA_STOPPED: "Start nova-compute, which is stopped. Its options are ready.",
    RestartStage.NOVA_STARTING: "nova-compute has just started with the right options.",
}
_AGAIN = "Mend the cause, and run `node-agent layout apply`."


class Restarter:
    """Takes the next step of a restart. The service and a command can take turns at that."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._clock = agent.runner.clock
        self._file = restart_file(agent.settings.state_path)
        self._inspector = Inspector(agent)
        self._watch = Watch(agent)

    def read(self) -> Restart:
        return self._file.read()

    def forgive(self) -> None:
        """Have a restart that has failed tried again, even with the same options."""
        self._file.update(lambda r: replace(r, text="") if r.stage is RestartStage.FAILED else r)

    def abandon(self) -> bool:
        """Open the host and forget the restart. Return False while its command is still running."""
        with locks.nova_restart(self._agent.settings.state_path) as lock:
            if lock is not None:
                self._end(self.read())
            return lock is not None

    def advance(self, layout: Layout, plans: Sequence[CardPlan], may_begin: bool = True) -> Requeue:
        """Take one step, and return when to take the next."""
        is_awaited = self._agent.settings.nova.managed_file and any(p.nova_lag for p in plans)
        if self.read().stage is RestartStage.NONE and not (is_awaited and may_begin):
            return DONE
        with locks.nova_restart(self._agent.settings.state_path) as lock:
            if lock is None:
                return _POLL_SECONDS
            restart = self.read()
            if not restart.stage.is_closed:
                return self._begin(restart, layout) if may_begin else DONE
            stages: dict[RestartStage, Callable[[], Requeue]] = {
                RestartStage.CLOSING: lambda: self._await_quiet(restart, layout),
                RestartStage.RESTARTING: lambda: self._restart(restart, layout, lock),
                RestartStage.REPORTING: lambda: self._await_report(restart, layout),
                RestartStage.UNDOING: lambda: self._undo(restart, lock),
                RestartStage.UNDONE: lambda: self._await_old_nova(restart),
            }
            return stages[restart.stage]()

    def _begin(self, restart: Restart, layout: Layout) -> Requeue:
        settings = self._agent.settings
        snapshot, plans = self._look(layout)
        path = settings.nova.managed_file
        if not (path and _needing_restart(plans)) or snapshot.lifecycle.decommission:
            return self._end(restart)
        if _is_changing(snapshot, plans):  # Cards that become free together cost one restart.
            return _POLL_SECONDS
        try:
            text = self._text(snapshot, plans, path)
        except Refused as error:
            if restart.stage is RestartStage.FAILED:
                self._note(restart, RestartStage.FAILED, str(error))
            else:
                self._give_way(restart, RestartStage.REFUSED, str(error))
            return DONE
        if restart.stage is RestartStage.FAILED and text == restart.text:
            return DONE
        if restart.stage is not RestartStage.FAILED and (
            stage := self._hand_over(path, text, plans)
        ):
            self._give_way(restart, stage, _HANDED_OVER[stage])
            return self._pause(self.read())
        tree = snapshot.placement.tree if snapshot.placement else None
        restart = replace(restart, root=tree.root.uuid if tree and tree.root else None, path=path)
        if restart.stage is RestartStage.BUSY and self._is_still_busy(restart):
            return self._pause(restart)
        if restart.stage is not RestartStage.QUEUED:
            restart = self._note(restart, RestartStage.QUEUED, "")
        if holders := places.take(settings):
            message = f"It waits for its turn to restart nova-compute, behind {listed(holders, 8)}."
            self._note(restart, RestartStage.QUEUED, message)
            return self._pause(restart)
        self._note(
            restart, RestartStage.CLOSING, "The host is closed for a restart of nova-compute."
        )
        return 0

    def _hand_over(self, path: str, text: str, plans: Sequence[CardPlan]) -> RestartStage | None:
        """Return the stage in which Nova needs no restart to follow, if it is in one."""
        agent = self._agent
        if processes.is_seen_to_be_stopped(agent.sources.root, process.NOVA_COMPUTE):
            self._write(path, text.encode())
            self._remove_stale_providers(plans)
            return RestartStage.NOVA_STOPPED
        nova = process.describe(
            process.started(agent.sources.root), agent.snapshot().host.nova.config
        )
        changes = [plan.card.record.changed_at for plan in plans if plan.nova_lag]
        is_current = not (nova.stale_file() or any(map(nova.predates, changes)))
        is_young = nova.started and not self._is_overdue(nova.started)
        if is_current and is_young and conf_file.read(path) == text:
            return RestartStage.NOVA_STARTING
        return None

    def _is_still_busy(self, restart: Restart) -> bool:
        """Whether the host would be closed in vain, as for a leaked allocation."""
        in_flight = self._watch.in_flight(self._closing(restart))
        return any(uuid in in_flight for uuid in restart.in_the_way)

    def _await_quiet(self, restart: Restart, layout: Layout) -> Requeue:
        in_flight = self._in_flight(restart)
        if not in_flight:
            snapshot, plans = self._look(layout)
            if not _is_changing(snapshot, plans):
                return self._prepare(restart, snapshot, plans)
            in_flight = {"": "a card is being changed"}
        work = listed(in_flight.values(), 4)
        if not self._is_overdue(restart.since):
            message = f"The host is closed for a restart of nova-compute, and waits since {work}."
            self._note(restart, RestartStage.CLOSING, message)
            return _POLL_SECONDS
        message = (
            f"The host is open again, since it did not get quiet: {work}. If that is no build or "
            "move, confirm the resize, or run nova-manage placement audit."
        )
        self._give_way(replace(restart, in_the_way=tuple(in_flight)), RestartStage.BUSY, message)
        return _LONGEST_PAUSE

    def _in_flight(self, restart: Restart) -> dict[str, str]:
        """Close the host, and return what a restart would lose now."""
        try:
            self._close(restart)
            in_flight = self._watch.in_flight(self._closing(restart))
            # A guest that was deleted meanwhile has left room, which a build may have taken.
            if not in_flight and self._close(restart):
                return {"": "a guest has just left"}
        except AgentError as error:
            return {"": str(error).rstrip(".")}
        return in_flight

    def _prepare(self, restart: Restart, snapshot: Snapshot, plans: Sequence[CardPlan]) -> Requeue:
        """Fix the file's text, now that no card can get another tenant."""
        if not (_needing_restart(plans) and self._agent.settings.nova.managed_file):
            return self._end(restart)
        try:
            text = self._text(snapshot, plans, restart.path)
            earlier = conf_file.read(restart.path)
        except Refused as error:
            self._give_way(restart, RestartStage.REFUSED, str(error))
            return DONE
        restart = replace(restart, text=text, earlier_text=earlier, log_size=log.size(self._log()))
        self._note(restart, RestartStage.RESTARTING, "nova-compute is being restarted.")
        return 0

    def _restart(self, restart: Restart, layout: Layout, lock: int) -> Requeue:
        try:
            self._write(restart.path, restart.text.encode())
            # An allocation of the agent's own must be gone from a provider whose class changes.
            if failure := self._agent.reconcile().placement_failure:
                raise failure.error()
            plans = self._look(layout)[1]
            if self._must_wait_again(restart):
                return _POLL_SECONDS
            self._remove_stale_providers(plans)
        except AgentError as error:
            if isinstance(error, Unreachable) and not self._is_overdue(restart.since):
                raise
            return self._fail(restart, str(error))
        if failure_text := self._run_command(restart, lock):
            return self._fail(restart, failure_text)
        self._note(restart, RestartStage.REPORTING, "nova-compute has been restarted.")
        return 0

    def _must_wait_again(self, restart: Restart) -> bool:
        """Look for builds once more, last of all. A Nova that a crash has left stopped has none."""
        root = self._agent.sources.root
        if self._is_overdue(restart.since) or not self._in_flight(restart):
            return False
        return not processes.is_seen_to_be_stopped(root, process.NOVA_COMPUTE)

    def _await_report(self, restart: Restart, layout: Layout) -> Requeue:
        try:
            self._close(restart)
            wrong = self._wrong_in_tree(layout)
        except Unreachable as error:
            wrong = [str(error).rstrip(".")]
        if not wrong:
            # Nova's new providers lack their traits, and their reservations if a class has changed.
            if failure := self._agent.reconcile().placement_failure:
                raise failure.error()
            return self._end(restart)
        if not self._is_overdue(restart.since):
            return _POLL_SECONDS
        cause = (
            f"nova-compute has not reported the cards: {'; '.join(wrong[:4])}. If it runs, "
            f"{restart.path} may not reach it, as in a container without the mount."
        )
        return self._fail(restart, cause)

    def _wrong_in_tree(self, layout: Layout) -> list[str]:
        snapshot, plans = self._look(layout)
        context = AuditContext(snapshot, builds=False)
        nova = process.describe(process.started(self._agent.sources.root), context.host.nova.config)
        lags = {p.address: awaiting.lag_of(p, context, nova) for p in plans if p.nova_lag}
        for card in nova_offer.unreported(snapshot):
            lags[card] = lags.get(card) or f"Placement offers {nova_offer.NOTHING}"
        return [f"for {card}, {lag}" for card, lag in lags.items() if lag]

    def _fail(self, restart: Restart, cause: str) -> Requeue:
        if error := log.last_error(self._log(), restart.log_size):
            cause = f"Nova has logged: {error.rstrip('.')}. {cause}"
        self._note(
            restart, RestartStage.UNDOING, f"The restart of nova-compute has failed. {cause}"
        )
        return 0

    def _undo(self, restart: Restart, lock: int) -> Requeue:
        earlier = restart.earlier_text
        try:
            self._write(restart.path, None if earlier is None else earlier.encode("latin-1"))
            self._agent.reconcile()
            failure = self._run_command(restart, lock)
        except Refused as error:
            failure = str(error)
        outcome = "It has been restarted with its earlier options."
        if failure:
            outcome = f"It may be down, since the undo has failed too: {failure}"
        self._note(restart, RestartStage.UNDONE, f"{restart.message} {outcome}")
        return 0

    def _await_old_nova(self, restart: Restart) -> Requeue:
        seconds = min(_START_SECONDS, self._agent.settings.nova.restart_timeout)
        if 0 <= self._clock.time() - restart.since < seconds:
            self._close(restart)
            return _POLL_SECONDS
        self._agent.reconcile()
        self._open(restart)
        self._note(restart, RestartStage.FAILED, f"{restart.message} {_AGAIN}")
        return 0

    def _run_command(self, restart: Restart, lock: int) -> str | None:
        """Restart Nova, and return the failure if there is one. The host is kept closed."""
        options = self._agent.settings.nova
        command = options.restart_command
        if not command:
            return "[nova] restart_command is not set."
        self._report("restart", process.NOVA_COMPUTE)
        timeout = options.restart_timeout
        _, outcome = start(lambda: programs.run(command, timeout, _OUTPUT_BYTES, [lock]), SYSTEM)
        while futures.wait([outcome], _POLL_SECONDS).not_done:
            try:
                self._close(restart)
            except AgentError as error:
                LOG.debug("The host cannot be kept closed: %s", error)
        try:
            output = outcome.result()
        except OSError as error:
            return f"{command[0]} cannot be run: {error.strerror}. Check [nova] restart_command."
        return None if output.status == 0 else f"{str(output).rstrip('.')}."

    def _remove_stale_providers(self, plans: Sequence[CardPlan]) -> None:
        """Delete the changed cards' mdev providers. New ones prove that Nova has the new types."""
        snapshot = self._agent.snapshot()
        tree = snapshot.placement.tree if snapshot.placement else None
        stale = [
            provider.uuid
            for plan in _needing_restart(plans)
            for provider, device in nova_offer.of_card(snapshot, plan.address)
            if device.is_mdev_parent
        ]
        if stale and tree and tree.root:
            self._agent.publishing.remove_stale_providers(tree.root.uuid, stale, delete=True)

    def _end(self, restart: Restart) -> Requeue:
        if restart.stage is not RestartStage.NONE:
            self._give_way(restart, RestartStage.NONE, "")
            return 0
        return DONE

    def _give_way(self, restart: Restart, stage: RestartStage, message: str) -> None:
        """Open the host, and give up its place."""
        if restart.stage.is_closed:
            self._open(restart)
        if restart.stage.may_have_place:
            places.give_up(self._agent.settings)
        self._note(restart if message else Restart(), stage, message)

    def _text(self, snapshot: Snapshot, plans: Sequence[CardPlan], path: str) -> str:
        if error := snapshot.placement_error:
            raise error
        text = conf_file.managed_text(self._agent, snapshot, plans, path)
        if problem := conf_file.why_not_writable(path):
            raise problem
        return text

    def _look(self, layout: Layout) -> tuple[Snapshot, list[CardPlan]]:
        scanner = self._agent.scanner
        scanner.scan(anew=False)
        snapshot = scanner.reread(holders=True, allocations=True)
        plans = self._inspector.plans(layout, snapshot)
        return snapshot, self._inspector.ask(plans, snapshot, force=False)

    def _closing(self, restart: Restart) -> Closing | None:
        client = self._agent.scanner.allocations.client
        return Closing(client, restart.root) if restart.root else None

    def _close(self, restart: Restart) -> bool:
        """Return whether the host had room for a build."""
        closing = self._closing(restart)
        was_open = bool(closing and closing.close())
        if was_open:
            self._report("close", "the host to new builds")
        return was_open

    def _open(self, restart: Restart) -> None:
        closing = self._closing(restart)
        if closing and closing.open():
            self._report("open", "the host to new builds")

    def _write(self, path: str, content: bytes | None) -> None:
        if conf_file.write(path, content):
            self._report("write", path)

    def _log(self) -> str | None:
        return log.path_in(self._agent.sources.nova_files())

    def _note(self, restart: Restart, stage: RestartStage, message: str) -> Restart:
        is_same = stage is restart.stage
        since = restart.since if is_same else self._clock.time()
        noted = replace(restart, stage=stage, message=message, since=since)
        return self._file.update(lambda _: noted)

    def _report(self, action: str, subject: str) -> None:
        self._agent.changes.report(Change(SYSTEM, action, subject))

    def _is_overdue(self, since: float) -> bool:
        """A clock that was set back must not prolong a wait."""
        return not -1 <= self._clock.time() - since < self._agent.settings.nova.restart_timeout

    def _pause(self, restart: Restart) -> float:
        """Return a pause that grows with the wait, so that a long queue spares the servers."""
        waited = self._clock.time() - restart.since if restart.since else 0
        return min(max(waited / 10, _POLL_SECONDS), _LONGEST_PAUSE) * random.uniform(0.8, 1.2)


def _needing_restart(plans: Sequence[CardPlan]) -> list[CardPlan]:
    return [plan for plan in plans if plan.nova_lag and not plan.stale_providers]


def _is_changing(snapshot: Snapshot, plans: Sequence[CardPlan]) -> bool:
    """Whether a card is about to look different, so that a file would be out of date at once."""
    is_due = any(plan.state is State.DRIFTED or plan.is_busy for plan in plans)
    return is_due or bool(settling.being_changed(snapshot))
