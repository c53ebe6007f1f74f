"""The partitions, as the status and the commands show them."""

from collections import Counter

from node_agent.features.fabric.model import FabricReason, FabricView, PartitionState
from node_agent.features.fabric.policy import offer
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.fabric.status_documents import PartitionStatus
from node_agent.model.errors import Refused
from node_agent.model.outcome import Verdict
from node_agent.model.reasons import Reason
from node_agent.model.surroundings import Links, Partition
from node_agent.model.text import counted
from node_agent.model.usage import Unit
from node_agent.policy import usage
from node_agent.policy.usage import Handout


def partitions(view: FabricView, facts: Facts) -> list[PartitionStatus]:
    """Describe every partition, including those in use that have dropped out of the table."""
    table = {n: claim.modules for n, claim in view.claims.items()} | dict(view.board.table)
    return [_partition(view, facts, number, table[number]) for number in sorted(table)]


def _partition(
    view: FabricView, facts: Facts, number: int, modules: frozenset[int]
) -> PartitionStatus:
    claim = view.claims.get(number)
    why_not = offer.why_not(view, facts, number)
    holder = claim.holder if claim else None
    if view.problem:
        why_not = why_not or "nothing can be activated now"
    return PartitionStatus(
        partition_id=number,
        size=len(modules),
        modules=sorted(modules),
        gpus=list(map(str, view.board.gpus(modules))),
        state=offer.state_of(view, number),
        offered=why_not is None,
        why_not=why_not,
        holder={"kind": holder.kind, "id": holder.id, "name": holder.name} if holder else None,
        activated_by_agent=claim.own if claim else None,
    )


def verdict(view: FabricView, facts: Facts) -> Verdict:
    if view.problem:
        return Verdict(False, *view.problem)
    for number, claim in view.claims.items():
        users = offer.users_of(view.board, facts, claim.modules)
        holders = sorted({str(user.holder) for user in users if user.running})
        if len(holders) > 1 and view.listing and number in view.listing.active:
            message = f"Partition {number} joins the GPUs of {' and '.join(holders)} by NVLink."
            return Verdict(
                False, FabricReason.PARTITION_SHARED, f"{message} Stop all but one of them."
            )
    failed = [
        f"Partition {number} has failed. {claim.problem}"
        for number, claim in view.claims.items()
        if claim.state is PartitionState.FAILED
    ]
    summary = f"Fabric Manager has {counted(len(view.board.table), 'partition')}."
    message = " ".join((*(failed or [summary]), *view.notes))
    if failed:
        return Verdict(False, "PartitionFailed", message)
    return Verdict(True, "ReadyWithNotes" if view.notes else Reason.READY, message)


def links(view: FabricView, facts: Facts) -> Links:
    """Return the GPUs that a partition may be joining by NVLink."""
    claims = {number: claim for number, claim in view.claims.items() if claim.blocks}
    joined = {
        gpu: Partition(number, claim.state)
        for number, claim in claims.items()
        for gpu in view.board.gpus(claim.modules)
    }
    if not any(claim.modules & view.board.unplaced for claim in claims.values()):
        return Links(joined)
    cause = "A partition is active on a module whose address is unknown"
    error = Refused("ModulesUnknown", cause, "Set [fabric] module_map.")
    return Links(joined, dict.fromkeys(facts.gpus.keys() - view.board.modules.keys(), error))


def gpu_states(view: FabricView, facts: Facts) -> Counter[str]:
    """Count the board's GPUs by their partition's state, or as Unhealthy."""
    states = {m: c.state.value for c in view.claims.values() if c.blocks for m in c.modules}
    return Counter(
        "Unhealthy"
        if usage.why_unfit(facts.usage, Unit((gpu,)), Handout.PARTITION)
        else states.get(module, PartitionState.AVAILABLE.value)
        for gpu, module in view.board.modules.items()
    )
