"""Which partitions can be had, and why the others cannot."""

from collections.abc import Collection, Iterator, Mapping

from node_agent.features.fabric.model import (
    GPUS_ON_A_BOARD,
    Board,
    Claim,
    FabricView,
    PartitionState,
)
from node_agent.features.fabric.policy.facts import Facts, User
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.pci import PciAddress
from node_agent.model.text import counted, listed


def why_not(view: FabricView, facts: Facts, number: int) -> str | None:
    """None for a partition that is free and sound."""
    if claim := view.claims.get(number):
        return standing(claim)
    return defect(view, facts, number) or rival(view, facts, number)


def standing(claim: Claim) -> str:
    if claim.problem:
        return f"it has failed: {claim.problem.rstrip('.')}"
    return f"{claim.holder} has it" if claim.holder else f"it is {claim.state.lower()}"


def defect(view: FabricView, facts: Facts, number: int) -> str | None:
    modules, listing = view.board.table[number], view.listing
    gpus = view.board.gpus(modules)
    if len(gpus) < len(modules):
        return f"no address is known for module {min(modules & view.board.unplaced)}"
    for gpu in gpus:
        if trouble := facts.unfit.get(gpu, None if gpu in facts.gpus else "is gone"):
            return f"{gpu} {trouble}"
        if listing and gpu in listing.failed_gpus:
            return f"{gpu} has a failed NVLink"
    if listing and number in listing.short_of_links:
        return "it has a failed NVLink"
    # A link that has failed at no GPU's end is one between the two baseboards.
    trunk = listing and listing.failed_switches and not listing.failed_gpus
    if trunk and len(baseboards(modules)) > 1:
        return "a link between the baseboards has failed"
    return None


def rival(view: FabricView, facts: Facts, number: int) -> str | None:
    modules = view.board.table[number]
    if obstacle := overlap(view.claims, number, modules):
        return obstacle
    for user in users_of(view.board, facts, modules):
        gpu = min(user.gpus.intersection(view.board.gpus(modules)))
        return f"{user.holder}{'' if user.running else ', shut off,'} has {gpu}"
    if number not in view.claims and view.is_open(number):
        return "a process has one of its GPUs open"
    return None


def overlap(claims: Mapping[int, Claim], number: int, modules: frozenset[int]) -> str | None:
    for other, claim in claims.items():
        if other != number and claim.blocks and claim.modules & modules:
            state = f"{claim.holder} has" if claim.holder else f"is {claim.state.lower()}"
            return f"it overlaps partition {other}, which {state}"
    return None


def users_of(board: Board, facts: Facts, modules: frozenset[int]) -> Iterator[User]:
    return (user for user in facts.users if board.modules_of(user.gpus) & modules)


def baseboards(modules: Collection[int]) -> set[int]:
    return {(module - 1) // GPUS_ON_A_BOARD for module in modules}


def free(view: FabricView, facts: Facts) -> list[int]:
    return [number for number in view.board.table if not why_not(view, facts, number)]


def state_of(view: FabricView, number: int) -> PartitionState:
    claim = view.claims.get(number)
    return claim.state if claim else PartitionState.AVAILABLE


def none_free(view: FabricView, facts: Facts, size: int) -> AgentError:
    table = view.board.table
    reasons = [f"{n}: {why_not(view, facts, n)}" for n in table if len(table[n]) == size]
    if not reasons:
        cause = f"The board has no partition of {counted(size, 'GPU')}"
        return BadInput("BadSize", cause, f"Its sizes are {listed(view.board.sizes, 16)}.")
    cause = f"No partition of {counted(size, 'GPU')} is free ({'; '.join(reasons[:4])})"
    return Refused("NoPartitionFree", cause, "See `node-agent fabric list`.")


def no_such_partition(board: Board, number: int) -> AgentError:
    cause = f"The board has no partition {number}"
    return BadInput("NoSuchPartition", cause, f"It has {listed(board.table, 64)}.")


def not_a_partition(board: Board, gpus: Collection[PciAddress]) -> AgentError:
    def named(modules: Collection[int]) -> str:
        return ",".join(map(str, board.gpus(modules)))

    modules = board.modules_of(gpus)
    alike = [each for each in board.table.values() if len(each) == len(modules)]
    nearest = sorted(alike, key=lambda each: -len(each & modules))[:2]
    remedy = (
        f"The nearest of that size: {' and '.join(map(named, nearest))}."
        if nearest
        else f"The board's partitions have {listed(board.sizes, 16)} GPUs."
    )
    cause = (
        f"{named(modules)} (module {listed(sorted(modules), 16)}) is no NVSwitch partition, so "
        "these GPUs would have no NVLink"
    )
    return Refused("NotAPartition", cause, remedy)
