"""The fabric plugin's units: partitions, or single GPUs of which a pod must take a partition."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from node_agent.features.fabric.model import POD, FabricView, PartitionState
from node_agent.features.fabric.policy import offer
from node_agent.features.fabric.policy.facts import Facts
from node_agent.features.kubelet.model import FABRIC, KubeletRules, Unit
from node_agent.features.kubelet.policy import pods, vfio
from node_agent.features.kubelet.policy.units import UnitChecker
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.text import slug
from node_agent.model.usage import HolderKind
from node_agent.model.usage import Unit as UsageUnit
from node_agent.policy import catalogue
from node_agent.policy.usage import Handout


def units(
    checker: UnitChecker, rules: KubeletRules, view: FabricView, facts: Facts
) -> Iterator[tuple[str, Unit]]:
    """Yield (resource name, unit) pairs."""
    board = view.board
    if board.model is None:
        return
    # The name must be the same on every node, so it comes from the catalogue, not from pci.ids.
    model = re.sub(r" [0-9]+GB$", "", catalogue.model_name(board.model) or board.model.product)
    stem = f"nvidia.com/gpu-{slug(model)}"
    reasons = {number: _why_not(view, facts, number) for number in board.table}
    if not rules.per_gpu:
        for number, modules in board.table.items():
            name, resource = pods.partition_device(number), f"{stem}-{len(modules)}x"
            unit = _unit(checker, resource, name, board.gpus(modules), reasons[number])
            yield resource, replace(unit, partition=number, selector=str(board.model))
        return
    for gpu, module in sorted(board.modules.items()):
        around = [n for n, modules in board.table.items() if module in modules]
        usable = any(reasons[n] is None or _is_held_by_pod(view, n) for n in around)
        problem = None if usable else reasons[around[-1]] if around else "it is in no partition"
        unit = _unit(checker, stem, str(gpu), [gpu], problem)
        yield stem, replace(unit, selector=str(board.model))


def obstacle(view: FabricView, facts: Facts, number: int) -> str | None:
    """Return why a pod cannot have a partition, or None.

    A pod on exactly its GPUs is no obstacle: the kubelet never gives the same devices out twice.
    """
    claim = view.claims.get(number)
    idle = (
        claim
        and claim.state is PartitionState.ACTIVE
        and claim.left_by == POD
        and not view.is_open(number)
    )
    if claim and not (idle or _is_held_by_pod(view, number)):
        return offer.describe_claim(claim)
    others = offer.without_holders_of(view.board, facts, number, HolderKind.POD)
    return offer.obstacle(view, others, number, Handout.POD_PARTITION)


def without_pods_on(
    view: FabricView, facts: Facts, gpus: Collection[PciAddress]
) -> tuple[FabricView, Facts]:
    """Return the view and facts without the pods on these GPUs, which the kubelet knows ended."""
    modules = view.board.modules_of(gpus)
    claims = {
        number: claim
        for number, claim in view.claims.items()
        if not (_is_held_by_pod(view, number) and claim.modules <= modules)
    }
    holdings = (h for h in facts.usage.holdings if h.holder.kind != POD or h.card not in gpus)
    found = replace(facts.usage, holdings=tuple(holdings))
    opened = view.opened.difference(gpus)
    return replace(view, claims=claims, opened=opened), replace(facts, usage=found)


def _why_not(view: FabricView, facts: Facts, number: int) -> str | None:
    if _is_held_by_pod(view, number):
        return offer.why_unfit(view, facts, number)
    return view.problem[1] if view.problem else obstacle(view, facts, number)


def _is_held_by_pod(view: FabricView, number: int) -> bool:
    claim = view.claims.get(number)
    return bool(claim and claim.holder and claim.holder.kind == POD)


def _unit(
    checker: UnitChecker, resource: str, name: str, cards: list[PciAddress], problem: str | None
) -> Unit:
    present = checker.snapshot.host.hardware.vfio_nodes
    gpus = [checker.gpus[card] for card in cards if card in checker.gpus]
    unbound = (vfio.obstacle(gpu, gpu.physical, present) for gpu in gpus)
    # An IOMMU group goes to a pod whole, and so must have no GPU of another unit.
    shared = (
        f"{gpu.address} shares its IOMMU group with {member.address}"
        for gpu in gpus
        for member in (gpu.iommu_group.others if gpu.iommu_group else ())
        if member.address in checker.gpus and member.address not in cards
    )
    found = checker.obstacle(FABRIC, resource, name, UsageUnit(tuple(cards)))
    fault = next(filter(None, (*unbound, *shared)), None)
    if found and found.reason == Reason.NOT_SCHEDULABLE:
        fault = found.cause
    of_fabric = None if checker.is_held(resource, name) else problem
    return Unit(
        name,
        tuple(cards),
        checker.numa_nodes(cards),
        fault or of_fabric or (found.cause if found else None),
        tuple(node for gpu in gpus for node in vfio.nodes(gpu.physical, present)),
        tuple(map(str, cards)),
        blocked_by_fabric=bool(problem) and not fault,
    )
