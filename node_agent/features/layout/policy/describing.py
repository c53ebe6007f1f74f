"""Describes a card as it is, in a layout's own terms, and sums a host's cards up."""

from collections import Counter
from collections.abc import Sequence

from node_agent.features.layout.model import (
    FENCE_SOURCE,
    Card,
    Layout,
    Mig,
    RestartStage,
    Shape,
    State,
    vgpus_on,
)
from node_agent.features.layout.policy import mig, planner, selection, target, vgpu_types
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.model.outcome import Verdict
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import TaskStage
from node_agent.model.text import counted, listed
from node_agent.model.usage import CardUsage

_WORST_FIRST = (State.FAILED, State.DRIFTED, State.WAITING)


def actual(card: Card, ask_driver: bool) -> Shape:
    """Return the shape that the card has. Without `ask_driver`, MIG is left out."""
    gpu = card.gpu
    if planner.is_passed_through(gpu):
        return Shape(passthrough=True)
    if not target.is_on_host_driver(gpu):
        return Shape()
    types = Counter(vgpu.type for vgpu in vgpus_on(gpu) if vgpu.type)
    kinds = vgpu_types.known(card, ask_driver and bool(types) and not gpu.mdev_types)
    times_used = Counter(kind.short_name.lower() for kind in kinds)
    names = {k.number: k.short_name for k in kinds if times_used[k.short_name.lower()] == 1}
    vgpus = {names.get(kind.removeprefix("nvidia-"), kind): count for kind, count in types.items()}
    state = card.driver.mig if ask_driver else None
    instances = None
    if state and state.enabled:
        instances = _instances(state, with_compute=not (types or gpu.vfs))
    # vGPUs imply the VFs that they need.
    vfs = len(gpu.vfs) if gpu.vfs and not types else None
    return Shape(vfs=vfs, mig=instances, vgpus=vgpus or None)


def _instances(state: Mig, with_compute: bool) -> dict[str, int]:
    """Count the instances by profile or, `with_compute`, their compute instances."""
    names = Counter[str]()
    for instance in state.instances:
        whole = mig.slices_of(instance.profile)
        parts = instance.compute if with_compute and instance.compute else (whole,)
        for slices in parts:
            names[instance.profile if slices == whole else f"{slices}c.{instance.profile}"] += 1
    return dict(names)


def verdict(
    layout: Layout, plans: Sequence[CardPlan], snapshot: Snapshot, restart: RestartStage
) -> Verdict:
    """Return the condition GPULayoutApplied. Its reason is the worst card's state.

    People boot a guest as soon as it is true, so it also waits for the layout's own fences.
    """
    name = layout.name
    if error := selection.why_it_picks_nothing(layout, snapshot):
        return Verdict.from_error(error)
    differing = [plan for state in _WORST_FIRST for plan in plans if plan.state is state]
    if differing:
        cards = (f"{plan.address} {plan.state.predicate}. {plan.message}" for plan in differing)
        return Verdict(False, differing[0].state.title(), f"Layout {name}: {' '.join(cards)}")
    if cause := _why_off_sale(snapshot, restart):
        return Verdict(False, State.WAITING.title(), f"Layout {name}: {cause}")
    applied = sum(plan.state is State.APPLIED for plan in plans)
    return Verdict(True, "Applied", f"The layout {name} is on {counted(applied, 'GPU')}.")


def _why_off_sale(snapshot: Snapshot, restart: RestartStage) -> str | None:
    """Return what the layout has yet to give back, once no card differs from it."""
    if restart.is_closed:
        return "The host is still closed for a restart of nova-compute."
    cards = [address for address, card in snapshot.usage.cards.items() if _awaits_release(card)]
    return f"Placement has yet to hear that {listed(cards)} may be sold again." if cards else None


def _awaits_release(card: CardUsage) -> bool:
    """A half changed card that the layout has let go of is not released, and does not count."""
    if task := card.tasks.get(FENCE_SOURCE):
        return task.stage not in (TaskStage.INTERRUPTED, TaskStage.FAILED)
    return FENCE_SOURCE in card.fences
