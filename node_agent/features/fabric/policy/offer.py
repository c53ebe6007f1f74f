"""Decides which partitions are free, and explains why the others are not."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from node_agent.features.fabric.model import (
    GPUS_ON_A_BOARD,
    Board,
    Claim,
    FabricView,
    PartitionState,
)
from node_agent.features.fabric.policy.facts import Facts, User, requests
from node_agent.model.errors import AgentError, BadInput, Refused
from node_agent.model.pci import PciAddress
from node_agent.model.text import counted, listed
from node_agent.model.usage import HolderKind, Unit
from node_agent.policy import card_usage, usage
from node_agent.policy.usage import Handout


def why_not(view: FabricView, facts: Facts, number: int) -> str | None:
    """Return why a partition is not offered, or None if it is free and healthy."""
    claim = view.claims.get(number)
    return describe_claim(claim) if claim else obstacle(view, facts, number, Handout.PARTITION)


def obstacle(view: FabricView, facts: Facts, number: int, handout: Handout) -> str | None:
    """Return what keeps the partition from a new holder, apart from a claim on it, or None."""
    modules = view.board.table[number]
    if cause := why_unfit(view, facts, number) or overlap(view.claims, number, modules):
        return cause
    # The view's open GPUs were read under the fabric's lock, and so are newer than the snapshot's.
    current = card_usage.with_open(facts.usage, () if number in view.claims else view.opened)
    found = usage.why_not_give_out(current, Unit(tuple(view.board.gpus(modules))), handout)
    return found.cause.rstrip(".") if found else None


def why_unfit(view: FabricView, facts: Facts, number: int) -> str | None:
    """Return what is wrong with the partition's GPUs or links, whoever has it."""
    modules = view.board.table[number]
    if unplaced := modules & view.board.unplaced:
        return f"no address is known for module {min(unplaced)}"
    found = usage.why_unfit(facts.usage, Unit(tuple(view.board.gpus(modules))), Handout.PARTITION)
    return found.cause if found else _failed_link(view, number)


def describe_claim(claim: Claim) -> str:
    if claim.problem:
        return f"it has failed: {claim.problem.rstrip('.')}"
    return f"{claim.holder} has it" if claim.holder else f"it is {claim.state.lower()}"


def without_holders_of(board: Board, facts: Facts, number: int, *kinds: HolderKind) -> Facts:
    """Return the facts without any holder of these kinds that has exactly this partition's GPUs."""
    theirs = {
        key
        for key, held in requests(facts.usage).items()
        if key[0].kind in kinds and board.partition_of(h.card for h in held if h.card) == number
    }
    others = (each for each in facts.usage.holdings if (each.holder, each.request) not in theirs)
    return replace(facts, usage=replace(facts.usage, holdings=tuple(others)))


def _failed_link(view: FabricView, number: int) -> str | None:
    modules, listing = view.board.table[number], view.listing
    if listing is None:
        return None
    if failed := listing.failed_gpus.intersection(view.board.gpus(modules)):
        return f"{min(failed)} has a failed NVLink"
    if number in listing.short_of_links:
        return "it has a failed NVLink"
    # A failed link that ends at no GPU must be between the two baseboards.
    if listing.failed_switches and not listing.failed_gpus and len(baseboards(modules)) > 1:
        return "a link between the baseboards has failed"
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
