"""Describes a card as it is, in a layout's own terms, and sums a host's cards up."""

from collections import Counter
from collections.abc import Sequence

from node_agent.features.layout.model import Card, Mig, Shape, State, vgpus_on
from node_agent.features.layout.policy import mig, planner, target, vgpu_types
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.model.outcome import Verdict
from node_agent.model.text import counted

_WORST_FIRST = (State.FAILED, State.DRIFTED, State.WAITING)


def actual(card: Card, ask_driver: bool) -> Shape:
    """Return the shape that the card has. Without `ask_driver`, MIG is left out."""
    gpu = card.gpu
    if planner.is_passed_through(gpu):
        return Shape(passthrough=True)
    if not target.is_on_host_driver(gpu):
        return Shape()
    types = Counter(each.type for each in vgpus_on(gpu) if each.type)
    kinds = vgpu_types.known(card, ask_driver and bool(types) and not gpu.mdev_types)
    names = Counter(kind.short_name.lower() for kind in kinds)
    by_number = {k.number: k.short_name for k in kinds if names[k.short_name.lower()] == 1}
    state = card.driver.mig if ask_driver else None
    return Shape(
        vfs=None if types else len(gpu.vfs) or None,
        mig=_instances(state, split=not (types or gpu.vfs)) if state and state.enabled else None,
        vgpus={by_number.get(t.removeprefix("nvidia-"), t): n for t, n in types.items()} or None,
    )


def _instances(state: Mig, split: bool) -> dict[str, int]:
    names = Counter[str]()
    for each in state.instances:
        whole = mig.slices_of(each.profile)
        for slices in (split and each.compute) or (whole,):
            names[each.profile if slices == whole else f"{slices}c.{each.profile}"] += 1
    return dict(names)


def verdict(name: str, plans: Sequence[CardPlan]) -> Verdict:
    """Return the condition GPULayoutApplied. Its reason is the worst card's state."""
    differing = [plan for state in _WORST_FIRST for plan in plans if plan.state is state]
    if not differing:
        applied = sum(plan.state is State.APPLIED for plan in plans)
        return Verdict(True, "Applied", f"The layout {name} is on {counted(applied, 'GPU')}.")
    cards = (f"{plan.address} is {plan.state}. {plan.message}" for plan in differing)
    return Verdict(False, differing[0].state.title(), f"Layout {name}: {' '.join(cards)}")
