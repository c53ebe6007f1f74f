"""Says how Nova is to offer each card: as the card is now, and never as it is only wanted."""

from collections import Counter
from collections.abc import Sequence

from node_agent.features.layout.model import Card, Shape, State, vgpus_on
from node_agent.features.layout.policy import planner, vgpu_types
from node_agent.features.layout.policy.card_plan import CardPlan
from node_agent.model.gpu import MdevType, VgpuType
from node_agent.policy.catalogue import NVIDIA
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.choice import Choice, find_type

_Types = dict[MdevType | VgpuType, int | None]


def choose(plans: Sequence[CardPlan], context: AuditContext) -> tuple[Choice, list[str]]:
    """Return the choice, and warnings. A card that is in use stays, whatever its layout says."""
    chosen: Choice = {}
    warnings: list[str] = []
    held = {holding.card for holding in context.snapshot.usage.holdings}
    for plan in plans:
        card = plan.card
        found = None
        if plan.has_shape and plan.wanted:
            found = _by_shape(card, plan.wanted, warnings)
        is_pending = not plan.has_shape and (plan.wanted or plan.state is State.FAILED)
        if found is None and (is_pending or plan.address in held):
            found = _as_it_is(card, context, warnings)
        if found is not None:
            chosen[plan.address] = found
        if is_pending:
            how = "left out" if found is None else "offered as it is now"
            warnings.append(
                f"{plan.address} does not have its layout yet, and is {how}. See `node-agent "
                "layout apply`."
            )
        elif found is None and plan.wanted:
            warnings.append(
                f"{plan.address} is left out, since the layout names no vGPU type for it."
            )
    return chosen, warnings


def with_label(card: Card, kind: MdevType | VgpuType) -> MdevType | VgpuType:
    """Return the type with its name, which a full vendor VFIO card no longer shows."""
    if isinstance(kind, MdevType) or kind in card.gpu.vgpu_types:
        return kind
    if name := card.type_names.get(str(kind.number)):
        return VgpuType(kind.number, name)
    for ask_driver in (False, True):
        for known in vgpu_types.known(card, ask_driver):
            if known.number == str(kind.number) and known.label != known.id:
                return VgpuType(kind.number, known.label)
    return kind


def _by_shape(card: Card, shape: Shape, warnings: list[str]) -> _Types | None:
    if shape.vgpus:
        return _of_vgpus(card, Counter(), warnings)
    return {} if shape.passthrough or (shape.vfs and card.gpu.id.vendor != NVIDIA) else None


def _as_it_is(card: Card, context: AuditContext, warnings: list[str]) -> _Types | None:
    gpu = card.gpu
    # Nova creates mdevs as it needs them, so it may offer more than exist.
    offered = Counter[str]()
    for offer in context.mdev_offers(gpu):
        offered[offer.mdev_type or ""] += offer.total
    if found := _of_vgpus(card, offered, warnings):
        return found
    given = context.given_out(gpu) if context.host.nova.config else []
    if gpu.vfs and gpu.id.vendor == NVIDIA:
        return None
    return {} if given or planner.is_passed_through(gpu) else None


def _of_vgpus(card: Card, offered: Counter[str], warnings: list[str]) -> _Types | None:
    gpu = card.gpu
    counts = Counter(vgpu.type for vgpu in vgpus_on(gpu) if vgpu.type)
    counts = Counter({name: max(count, offered[name]) for name, count in counts.items()}) or offered
    kinds = {name: with_label(card, kind) for name in counts if (kind := find_type(gpu, name))}
    known = vgpu_types.known(card, ask_driver=False)
    wants = vgpu_types.resolve({name: counts[name] for name in kinds}, known)
    if len(wants) > 1 and not gpu.mdev_types:
        wants.sort(key=lambda want: -(want.count or 0) * want.memory_mib)
        left_out = ", ".join(
            (kinds[w.name].description or w.name).rpartition(" ")[2] for w in wants[1:]
        )
        warnings.append(
            f"{gpu.address} offers no {left_out}: Nova takes one type from such a card."
        )
        del wants[1:]
    return {kinds[want.name]: want.count for want in wants} or None
