"""Deactivates idle partitions and retries failed ones."""

from collections.abc import Iterator

from node_agent.features.fabric.model import Claim, PartitionState
from node_agent.features.fabric.policy import offer
from node_agent.features.fabric.session import Session
from node_agent.model.errors import AgentError
from node_agent.model.text import listed


def run(session: Session, recovering: bool = False) -> list[AgentError]:
    """Act on each claim that is due, and return the errors.

    `recovering` skips the backoff, and also activates partitions for guests that run without one.
    """
    errors = []
    for number, claim in list(session.claims.items()):
        failed = claim.state is PartitionState.FAILED
        if session.reconciler.is_due(claim) or (recovering and failed):
            try:
                _retry_or_deactivate(session, number, claim)
            except AgentError as error:
                errors.append(error)
    if recovering:
        for holder, partition in list(session.reconciler.unserved(session.claims)):
            try:
                if partition is not None:
                    session.activate(partition, holder)
            except AgentError as error:
                errors.append(error)
    session.notes += unserved_warnings(session)
    idle = [n for n, c in session.claims.items() if not c.holder and session.reconciler.is_due(c)]
    if idle and session.facts.obstacle:
        session.notes.append(
            f"Partition {listed(idle)} stays as it is, since who holds its GPUs is unknown. "
            f"{session.facts.obstacle}"
        )
    return errors


def unserved_warnings(session: Session) -> Iterator[str]:
    """Yield a warning for each guest or pod that runs without an active partition."""
    for holder, number in session.reconciler.unserved(session.claims):
        remedy = (
            "Its GPUs do not form a partition."
            if number is None
            else f"`node-agent fabric recover` activates partition {number} for it."
        )
        yield f"T{str(holder)[1:]} runs without an active partition. {remedy}"


def _retry_or_deactivate(session: Session, number: int, claim: Claim) -> None:
    reconciler = session.reconciler
    if claim.closing:
        if not reconciler.is_open(claim):
            session.deactivate(number)
    elif claim.state is PartitionState.ACTIVE:
        if reconciler.is_unused(claim):
            session.deactivate(number)
    elif claim.state is PartitionState.FAILED and number in session.board.table:
        if offer.overlap(session.claims, number, claim.modules):
            return
        if claim.holder:
            session.activate(number, claim.holder)
        elif reconciler.is_unused(claim):  # Only an activation shows whether it works again.
            session.activate(number, None)
            session.deactivate(number)
