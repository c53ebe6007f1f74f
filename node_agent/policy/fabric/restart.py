"""The active list that Fabric Manager needs after a restart. It routes no other partition."""

from node_agent.model.errors import AgentError, Refused
from node_agent.model.fabric import GUEST, POD, Board, Claim, Ledger
from node_agent.model.fabric import PartitionState as State
from node_agent.model.text import listed
from node_agent.policy.fabric import modules
from node_agent.policy.fabric.facts import Facts


def active_list(
    ledger: Ledger, board: Board, facts: Facts, rebooted: bool, now: float
) -> dict[int, Claim]:
    """Raises unless it can be proved: by a whole ledger, or else by every guest's devices."""
    proved = ledger.listed
    if not (proved or rebooted or facts.known == {GUEST, POD}):
        raise _unproved(f"who holds the GPUs is unknown. {facts.obstacle or ''}")
    up = (State.ACTIVE, State.ALLOCATED)
    held = {
        number: claim
        for number, claim in ledger.claims.items()
        if claim.holder and claim.state is not State.ACTIVATING
    }
    for user in (each for each in facts.users if each.running):
        wanted, number = board.modules_of(user.gpus), board.partition_of(user.gpus)
        unplaced = user.gpus & modules.unmapped(board, facts.gpus)
        if not (wanted or unplaced):
            continue
        clashes = any(claim.modules & wanted for claim in held.values())
        recorded = [n for n, c in ledger.claims.items() if c.modules & wanted and c.blocks]
        if recorded and not clashes:
            held |= {n: ledger.claims[n] for n in recorded}
        elif number is not None and user.whole and not (unplaced or clashes):
            held[number] = Claim(State.ALLOCATED, wanted, now, user.holder)
        elif not proved:
            what = "module ids or partition table" if unplaced else "partition"
            raise _unproved(f"{user.holder} has {listed(sorted(user.gpus))}, of no known {what}")
    claims = {n: claim for n, claim in ledger.claims.items() if claim.state in up} | held
    covered = {gpu for claim in claims.values() for gpu in board.gpus(claim.modules)}
    on_board = board.modules.keys() | modules.unmapped(board, facts.gpus)
    if not proved and (strangers := facts.opened.intersection(on_board) - covered):
        raise _unproved(f"an unknown process has {listed(sorted(strangers))} open")
    return claims


def _unproved(why: str) -> AgentError:
    return Refused(
        "ActiveListUnproved",
        f"It may be waiting for its active list. The agent has no record of that, and {why}",
        "No list is sent, since a wrong one would cut guests' NVLinks. Mend that and restart "
        "Fabric Manager, or send the list yourself with `fmpm --set-activated-list`.",
    )
