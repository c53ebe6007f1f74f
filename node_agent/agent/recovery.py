"""Finishes or undoes the tasks that a crash, a reboot or an outage has cut short."""

import functools
from collections.abc import Callable, Mapping

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.parts import Reconciler
from node_agent.agent.runner import DONE, Requeue
from node_agent.model.errors import joined
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import TaskRecord, TaskStage
from node_agent.policy import tasks

Recover = Callable[[Agent, PciAddress], None]
"""A feature's function that acquires a half changed card again, and finishes or undoes its task."""

_BUSY_SECONDS = 1.0
"""Nothing announces the death of the process that runs a task, so its lock is tried this often."""


class Recovery(Reconciler):
    """The one recovery, for every purpose. The service runs it by itself, and `sync` runs it once.

    A task whose feature has no recovery keeps its fence until that feature acquires the card again.
    """

    def __init__(self, agent: Agent, recoveries: Mapping[str, Recover]) -> None:
        """`recoveries` has the features' functions by fence source."""
        self._agent = agent
        self._recoveries = recoveries

    def sync(self, result: Changes) -> None:
        if not self._agent.dry_run:
            for card in self._unfinished(self._agent.snapshot()):
                result.attempt(functools.partial(self._recover, card))

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if self._agent.dry_run:
            return
        for card, records in self._unfinished(snapshot).items():
            recover = functools.partial(self._recover, card)
            holders = [held for held in snapshot.usage.holdings if held.card == card]
            self._agent.runner.controller(f"recovery of {card}", recover).observe(
                (records, holders)
            )

    def _unfinished(self, snapshot: Snapshot) -> dict[PciAddress, list[TaskRecord]]:
        if snapshot.is_withdrawn:
            return {}
        boot = snapshot.host.signals.boot
        found = {
            address: [task for task in card.tasks.values() if tasks.needs_recovery(task, boot)]
            for address, card in snapshot.usage.cards.items()
        }
        return {address: records for address, records in found.items() if records}

    def _recover(self, address: PciAddress) -> Requeue:
        agent = self._agent
        if address not in self._unfinished(agent.snapshot()):
            return DONE
        result = Changes.none(dry_run=False)
        if agent.tasks.close_out([address], result):
            return _BUSY_SECONDS
        card = agent.store.read().history.card(address)
        for source, task in card.tasks.items() if card else ():
            if task.stage is TaskStage.INTERRUPTED and source in self._recoveries:
                self._recoveries[source](agent, address)
        if result.errors:
            raise joined([failure.error() for failure in result.errors])
        return DONE
