"""What a person or a controller asks of the fabric."""

from collections.abc import Callable
from dataclasses import replace

from oslo_config import cfg

from node_agent.agent.sync import Result
from node_agent.features.fabric import upkeep
from node_agent.features.fabric.manager import Manager
from node_agent.features.fabric.model import PartitionState, Strategy
from node_agent.features.fabric.policy import offer, report, strategies
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.session import Session
from node_agent.model.errors import AgentError, Refused
from node_agent.model.text import listed
from node_agent.policy.describe import Json

Answer = tuple[Json, Result]


class Partitions:
    def __init__(
        self, conf: cfg.ConfigOpts, manager: Manager, facts: Callable[[bool], Facts]
    ) -> None:
        """`facts` is told whether the holders must be read anew."""
        self._conf = conf
        self._manager = manager
        self._facts = facts

    def partitions(self) -> Answer:
        result = Result()
        with self._manager.turn(self._facts(False), result.changes.append) as session:
            session.connect(may_resume=False)
        result.warnings += (*session.view.notes, *upkeep.unserved(session))
        verdict = report.verdict(session.view, session.facts)
        result.warnings += [verdict.message] * (verdict.reason == "PartitionShared")
        if session.facts.obstacle:
            result.warnings.append(f"Who holds the GPUs is unknown. {session.facts.obstacle}")
        return {"partitions": report.partitions(session.view, session.facts)}, result

    def activate(
        self, size: int | None, number: int | None, strategy: str | None, dry_run: bool
    ) -> Answer:
        """One of `size` and `number` is given."""
        result, facts = Result(), self._facts(False)
        if facts.obstacle:
            raise facts.obstacle
        with self._manager.turn(facts, result.changes.append, dry_run) as session:
            session.connect()
            if number is None:
                assert size is not None
                number = choose(session, Strategy(strategy or self._conf.fabric.strategy), size)
            else:
                _check_named(session, number)
            claim = session.claims.get(number)
            session.activate(number, claim.holder if claim else None)
        result.warnings += session.view.notes
        gpus = session.board.gpus(session.board.table[number])
        return {"partitionId": number, "gpus": list(map(str, gpus))}, result

    def deactivate(self, number: int, force: bool, dry_run: bool) -> Answer:
        result = Result()
        with self._manager.turn(self._facts(True), result.changes.append, dry_run) as session:
            session.connect()
            if number in session.claims:
                if not force:
                    _check_unused(session, number)
                session.deactivate(number)
            elif number not in session.board.table:
                raise offer.no_such_partition(session.board, number)
        return {"partitionId": number}, result

    def recover(self, dry_run: bool) -> Answer:
        result = Result()
        with self._manager.turn(self._facts(True), result.changes.append, dry_run) as session:
            try:
                session.connect()
                result.errors += upkeep.tend(session, urgently=True)
            except AgentError:
                # After a rehearsal Fabric Manager still waits, and answers nothing.
                if not (dry_run and result.changes):
                    raise
        result.warnings += session.view.notes
        active = session.listing.active if session.listing else session.claims.keys()
        return {"active": sorted(active)}, result

    def release_all(self, dry_run: bool) -> Result:
        """Those of the agent's that nobody holds, for a host that leaves."""
        result = Result()
        with self._manager.turn(self._facts(True), result.changes.append, dry_run) as session:
            if session.claims:
                session.connect()
            for number in [n for n, claim in session.claims.items() if claim.own]:
                _check_unused(session, number)
                session.deactivate(number)
        return result


def choose(session: Session, strategy: Strategy, size: int) -> int:
    view, facts = session.view, session.facts
    found = strategies.ranked(
        strategy, session.board, offer.free(view, facts), size, facts.topology
    )
    if not found:
        raise offer.none_free(view, facts, size)
    return found[0]


def _check_named(session: Session, number: int) -> None:
    """It may be a guest's: that is how one gets its partition where libvirt runs no hook."""
    board, facts = session.board, session.facts
    if number not in board.table:
        raise offer.no_such_partition(board, number)
    claim = session.claims.get(number)
    if claim and claim.state in (PartitionState.ACTIVE, PartitionState.ALLOCATED):
        return
    others = tuple(user for user in facts.users if board.partition_of(user.gpus) != number)
    view = replace(session.view, opened=frozenset())
    obstacle = offer.defect(view, facts, number) or offer.rival(
        view, replace(facts, users=others), number
    )
    if obstacle:
        cause = f"Partition {number} cannot be activated: {obstacle}"
        raise Refused("PartitionNotFree", cause, "See `node-agent fabric list`.")


def _check_unused(session: Session, number: int) -> None:
    claim, facts = session.claims[number], session.facts
    remedy = "With --force it is deactivated all the same, and its GPUs lose NVLink."
    refusal: AgentError | None = facts.obstacle and type(facts.obstacle)(
        facts.obstacle.reason, str(facts.obstacle), remedy
    )
    if claim.holder:
        refusal = Refused(
            "PartitionInUse", f"Partition {number} is in use by {claim.holder}", remedy
        )
    elif opened := facts.opened.intersection(session.board.gpus(claim.modules)):
        cause = f"Partition {number} is in use: a process has {listed(sorted(opened))} open"
        refusal = Refused("PartitionInUse", cause, remedy)
    if refusal:
        raise refusal
