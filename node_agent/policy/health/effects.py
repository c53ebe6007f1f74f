"""Whether each fence keeps its GPU out of scheduling, judged by the current providers."""

from collections.abc import Collection, Mapping, Sequence

from node_agent.model.health import KUBELET, RESERVED, TRAIT, Effect, Effects, Fence
from node_agent.model.pci import PciAddress
from node_agent.model.provider import Provider
from node_agent.policy.nova.matching import MANAGED_BY_NOVA
from node_agent.policy.traits import UNHEALTHY
from node_agent.policy.tree import Reserve, Target, has_room

PLACEMENT_OFF = Effect(False, "[placement] enabled is false, so the GPU stays schedulable.")
PENDING = Effect(False, "It has not reached Placement yet; see GPUPlacementSynced.")
_BY_KUBELET = Effect(True, "The kubelet gives out no device that is Unhealthy or gone.", KUBELET)
_NO_PROVIDER = "The GPU has no provider in Placement."
_ASKS_PLACEMENT = "The scheduler takes its candidates from Placement"


def effects(
    fenced: Collection[PciAddress],
    targets: Sequence[Target],
    providers: Mapping[str, Provider],
    builds: bool,
) -> Effects:
    with_inventory: dict[PciAddress, list[tuple[Target, Provider]]] = {}
    for target in targets:
        provider = providers.get(target.provider.uuid)
        if target.gpu and provider and provider.inventories:
            with_inventory.setdefault(target.gpu, []).append((target, provider))
    return Effects(
        fences={gpu: _effect(with_inventory.get(gpu, []), builds) for gpu in fenced},
        still_reserved=frozenset(
            gpu
            for gpu, found in with_inventory.items()
            if gpu not in fenced and not any(_is_schedulable(provider) for _, provider in found)
        ),
    )


def of_fence(fence: Fence, reported: Effect | None, with_placement: bool) -> Effect:
    """Return a fence's effect. `reported` is what the Placement publisher last found for it."""
    if fence.withheld:
        return Effect(False, fence.withheld)
    if fence.by_kubelet and not (reported and reported.effective):
        return _BY_KUBELET
    return (reported or PENDING) if with_placement else PLACEMENT_OFF


def _is_schedulable(provider: Provider) -> bool:
    return has_room(provider.inventories) and UNHEALTHY not in provider.traits


def _effect(with_inventory: Sequence[tuple[Target, Provider]], builds: bool) -> Effect:
    if not with_inventory:
        advice = "" if builds else " Passthrough needs [pci] report_in_placement in nova.conf."
        return Effect(False, _NO_PROVIDER + advice)
    if any(_is_schedulable(provider) for _, provider in with_inventory):
        return PENDING
    if any(target.reserve is not Reserve.ALL for target, _ in with_inventory):
        return Effect(True, f"{_ASKS_PLACEMENT}, and every vGPU flavor forbids {UNHEALTHY}.", TRAIT)
    if any(MANAGED_BY_NOVA in provider.traits for _, provider in with_inventory):
        return Effect(
            True, f"{_ASKS_PLACEMENT}, with [filter_scheduler] pci_in_placement.", RESERVED
        )
    return Effect(True, f"{_ASKS_PLACEMENT}.", RESERVED)
