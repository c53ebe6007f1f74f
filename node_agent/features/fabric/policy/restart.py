"""Works out the active list. After a restart, Fabric Manager routes only the partitions in it."""

from collections.abc import Iterator

from node_agent.features.fabric.model import GUEST, POD, Board, Claim, Ledger
from node_agent.features.fabric.model import PartitionState as State
from node_agent.features.fabric.policy import modules
from node_agent.features.fabric.policy.facts import Facts
from node_agent.model.errors import AgentError, Refused
from node_agent.model.text import listed


def active_claims(
    ledger: Ledger, board: Board, facts: Facts, rebooted: bool, now: float
) -> dict[int, Claim]:
    """Return the claims that belong in the active list.

    It raises Refused unless a complete ledger, or else every guest's devices, prove the list.
    """
    if not (ledger.listed or rebooted or facts.known == {GUEST, POD}):
        raise _unproved(f"who holds the GPUs is unknown. {facts.obstacle or ''}".rstrip(". "))
    held = {
        number: claim
        for number, claim in ledger.claims.items()
        if claim.holder and claim.state is not State.ACTIVATING
    }
    for user in (each for each in facts.users if each.running):
        # A pod keeps its devices across a reboot, but gets its partition only when it starts again.
        if rebooted and user.holder.kind == POD and facts.opened.isdisjoint(user.gpus):
            continue
        wanted, number = board.modules_of(user.gpus), board.partition_of(user.gpus)
        unplaced = user.gpus & modules.unmapped(board, facts.gpus)
        if not (wanted - ledger.unserved or unplaced):
            continue
        clashes = any(claim.modules & wanted for claim in held.values())
        recorded = [n for n, c in ledger.claims.items() if c.modules & wanted and c.blocks]
        if recorded and not clashes:
            held |= {n: ledger.claims[n] for n in recorded}
        elif number is not None and user.whole and not (unplaced or clashes):
            held[number] = Claim(State.ALLOCATED, wanted, now, user.holder)
        elif not ledger.listed:
            what = "module ids or partition table" if unplaced else "partition"
            raise _unproved(f"{user.holder} has {listed(sorted(user.gpus))}, of no known {what}")
    up = (State.ACTIVE, State.ALLOCATED)
    claims = {n: claim for n, claim in ledger.claims.items() if claim.state in up} | held
    explained = board.gpus(ledger.unserved.union(*(claim.modules for claim in claims.values())))
    on_board = set(board.modules)
    if not ledger.listed:
        on_board |= modules.unmapped(board, facts.gpus)
    if unexplained := facts.opened.intersection(on_board).difference(explained):
        raise _unproved(f"an unknown process has {listed(sorted(unexplained))} open")
    return claims


def candidate_lists(claims: dict[int, Claim], board: Board, facts: Facts) -> Iterator[set[int]]:
    """Yield the lists to try in order: one dropped partition may get a whole list refused."""
    known = {number for number in claims if number in board.table or not board.table}
    yield known
    lost = board.modules_of(board.modules.keys() - facts.gpus.keys() | facts.dead)
    if (healthy := {number for number in known if not claims[number].modules & lost}) != known:
        yield healthy


def _unproved(why: str) -> AgentError:
    return Refused(
        "ActiveListUnproved",
        f"It may be waiting for its active list, which the agent cannot prove: {why}",
        "No list is sent, since a wrong one would cut guests' NVLinks. Fix that and restart "
        "Fabric Manager, or send the list yourself with `fmpm --set-activated-list`.",
    )
