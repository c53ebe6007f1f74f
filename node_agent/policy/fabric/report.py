"""The partitions, as the status and the commands show them."""

from collections import Counter

from node_agent.model.fabric import PartitionState, Snapshot
from node_agent.model.outcome import Verdict
from node_agent.model.text import counted
from node_agent.policy.describe import Json, known
from node_agent.policy.fabric import offer
from node_agent.policy.fabric.facts import Facts


def partitions(snapshot: Snapshot, facts: Facts) -> list[Json]:
    """With those in use that have dropped out of the table."""
    table = {n: claim.modules for n, claim in snapshot.claims.items()} | dict(snapshot.board.table)
    return [_partition(snapshot, facts, number, table[number]) for number in sorted(table)]


def _partition(snapshot: Snapshot, facts: Facts, number: int, modules: frozenset[int]) -> Json:
    claim, why_not = snapshot.claims.get(number), offer.why_not(snapshot, facts, number)
    holder = claim.holder if claim else None
    if snapshot.problem:
        why_not = why_not or "nothing can be activated now"
    return known(
        partitionId=number,
        size=len(modules),
        modules=sorted(modules),
        gpus=list(map(str, snapshot.board.gpus(modules))),
        state=offer.state_of(snapshot, number).value,
        offered=why_not is None,
        whyNot=why_not,
        holder={"kind": holder.kind, "id": holder.id, "name": holder.name} if holder else None,
        activatedByAgent=claim.own if claim else None,
    )


def verdict(snapshot: Snapshot, facts: Facts) -> Verdict:
    if snapshot.problem:
        return Verdict(False, *snapshot.problem)
    for number, claim in snapshot.claims.items():
        users = offer.users_of(snapshot.board, facts, claim.modules)
        holders = sorted({str(user.holder) for user in users if user.running})
        if len(holders) > 1 and snapshot.listing and number in snapshot.listing.active:
            message = f"Partition {number} joins the GPUs of {' and '.join(holders)} by NVLink."
            return Verdict(False, "PartitionShared", f"{message} Stop all but one of them.")
    failed = [
        f"Partition {number} has failed. {claim.problem}"
        for number, claim in snapshot.claims.items()
        if claim.state is PartitionState.FAILED
    ]
    summary = f"Fabric Manager has {counted(len(snapshot.board.table), 'partition')}."
    message = " ".join((*(failed or [summary]), *snapshot.notes))
    if failed:
        return Verdict(False, "PartitionFailed", message)
    return Verdict(True, "ReadyWithNotes" if snapshot.notes else "Ready", message)


def gpu_states(snapshot: Snapshot, facts: Facts) -> Counter[str]:
    """Each of the board's GPUs by its partition's state, or as Unhealthy."""
    states = {m: c.state.value for c in snapshot.claims.values() if c.blocks for m in c.modules}
    return Counter(
        "Unhealthy"
        if gpu in facts.unfit or gpu not in facts.gpus
        else states.get(module, PartitionState.AVAILABLE.value)
        for gpu, module in snapshot.board.modules.items()
    )
