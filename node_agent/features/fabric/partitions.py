"""The operations on partitions that the commands and the API offer."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.features.fabric import housekeeping
from node_agent.features.fabric.documents import (
    Activation,
    Deactivation,
    Partitions,
    Recovery,
)
from node_agent.features.fabric.manager import Manager
from node_agent.features.fabric.model import FabricReason, FabricView, PartitionState, Strategy
from node_agent.features.fabric.policy import offer, report, strategies
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Session
from node_agent.features.fabric.settings import FabricOptions
from node_agent.model.errors import AgentError, Refused
from node_agent.model.outcome import Change
from node_agent.model.text import listed
from node_agent.model.usage import HolderKind, Unit
from node_agent.policy import usage


class PartitionCommands:
    """Lists, activates and deactivates partitions, each in one session."""

    def __init__(self, agent: Agent, manager: Manager, facts: Callable[[bool], Facts]) -> None:
        """`facts` returns the host's facts. Its argument says whether to read the holders anew."""
        self._agent = agent
        self._manager = manager
        self._facts = facts

    def partitions(self) -> Partitions:
        with self._session(anew=False) as (session, _):
            session.connect(may_resume=False)
        session.notes += housekeeping.unserved_warnings(session)
        return describe(session.view, session.facts)

    def activate(self, size: int | None, number: int | None, strategy: str | None) -> Activation:
        """Activate a free partition of `size` GPUs, or else the partition `number`."""
        with self._session(anew=False) as (session, result):
            if session.facts.obstacle:
                raise session.facts.obstacle
            session.connect()
            if number is None:
                assert size is not None
                default = self._agent.settings.of(FabricOptions).strategy
                number = choose(session, Strategy(strategy or default), size)
            else:
                _check_named(session, number)
            claim = session.claims.get(number)
            session.activate(number, claim.holder if claim else None)
        result.warnings += session.view.notes
        gpus = session.board.gpus(session.board.table[number])
        return Activation(*result.fields(), number, list(map(str, gpus)))

    def deactivate(self, number: int, force: bool) -> Deactivation:
        with self._session(anew=True) as (session, result):
            session.connect()
            if number in session.claims:
                if not force:
                    _check_unused(session, number)
                session.deactivate(number)
            elif number not in session.board.table:
                raise offer.no_such_partition(session.board, number)
        return Deactivation(*result.fields(), number)

    def recover(self) -> Recovery:
        with self._session(anew=True) as (session, result):
            try:
                session.connect()
                result.fail(*housekeeping.run(session, recovering=True))
            except AgentError:
                # After a dry run Fabric Manager still waits for its list, and answers nothing.
                if not (result.dry_run and result.changes):
                    raise
        result.warnings += session.view.notes
        active = session.listing.active if session.listing else session.claims.keys()
        return Recovery(*result.fields(), sorted(active))

    def release_all(self) -> None:
        """Deactivate the partitions that the agent has activated, to decommission the host."""
        with self._session(anew=True) as (session, _):
            if session.claims:
                session.connect()
            for number in [n for n, claim in session.claims.items() if claim.own]:
                _check_unused(session, number)
                session.deactivate(number)

    @contextlib.contextmanager
    def _session(self, anew: bool) -> Iterator[tuple[Session, Changes]]:
        result = Changes.none(self._agent.dry_run)

        def note(change: Change) -> None:
            result.changes.append(change)
            self._agent.changes.report(change)

        with self._manager.session(self._facts(anew), note) as session:
            yield session, result


def describe(view: FabricView, facts: Facts) -> Partitions:
    warnings, verdict = list(view.notes), report.verdict(view, facts)
    if verdict.reason == FabricReason.PARTITION_SHARED:
        warnings.append(verdict.message)
    if facts.obstacle:
        warnings.append(f"Who holds the GPUs is unknown. {facts.obstacle}")
    return Partitions(report.partitions(view, facts), warnings)


def choose(session: Session, strategy: Strategy, size: int) -> int:
    view, facts = session.view, session.facts
    for gpu in view.board.modules:
        doubt = usage.why_not_give_out(facts.usage, Unit((gpu,)))
        if doubt and doubt.is_doubt:
            raise doubt.error()
    found = strategies.ranked(
        strategy, session.board, offer.free(view, facts), size, facts.topology
    )
    if not found:
        raise offer.none_free(view, facts, size)
    return found[0]


def _check_named(session: Session, number: int) -> None:
    """Raise unless the partition may be activated.

    A guest on exactly its GPUs is no obstacle: without libvirt's hook, this is how it gets NVLink.
    """
    board, facts = session.board, session.facts
    if number not in board.table:
        raise offer.no_such_partition(board, number)
    claim = session.claims.get(number)
    if claim and claim.state in (PartitionState.ACTIVE, PartitionState.ALLOCATED):
        return
    others = offer.without_holders_of(board, facts, number, *HolderKind)
    view = replace(session.view, opened=frozenset())
    if obstacle := offer.obstacle(view, others, number, usage.Handout.PARTITION):
        cause = f"Partition {number} cannot be activated: {obstacle}"
        raise Refused("PartitionNotFree", cause, "See `node-agent fabric list`.")


def _check_unused(session: Session, number: int) -> None:
    claim, facts = session.claims[number], session.facts
    remedy = "With --force it is deactivated all the same, and its GPUs lose NVLink."
    if claim.holder:
        raise Refused("PartitionInUse", f"Partition {number} is in use by {claim.holder}", remedy)
    if opened := facts.opened.intersection(session.board.gpus(claim.modules)):
        cause = f"Partition {number} is in use: a process has {listed(sorted(opened))} open"
        raise Refused("PartitionInUse", cause, remedy)
    if facts.obstacle:
        raise type(facts.obstacle)(facts.obstacle.reason, str(facts.obstacle), remedy)
