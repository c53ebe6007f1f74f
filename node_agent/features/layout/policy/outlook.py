"""Says of one card what is to be done, and whether it may be done now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from node_agent.features.layout.model import Card, NotReady, Shape, State, vgpus_on
from node_agent.features.layout.policy import planner, restoring, steps, vgpu_types
from node_agent.features.layout.policy.steps import Step
from node_agent.model.errors import AgentError
from node_agent.model.pci import is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import HolderKind, Holding, Obstacle, Topic
from node_agent.policy import usage
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.usage import Asker, Unit


@dataclass(frozen=True, slots=True)
class Outlook:
    """A card's state, and the steps that may be taken now."""

    card: Card
    wanted: Shape | None
    state: State
    message: str = ""
    aim: Shape | None = None
    """What `steps` lead to. It differs from `wanted` while guests get their devices back."""
    steps: tuple[Step, ...] = ()
    needs_fence: bool = False
    """Whether it must stay out of scheduling, to be changed now or to become free."""
    is_held: bool = False
    can_be_raced: bool = False
    """Whether its fence must hold before the first step."""
    driver_is_late: bool = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether it waits, but not for a holder. Its fence then stays as it is."""
        return self.state is State.WAITING and not self.is_held


def of_card(
    card: Card,
    wanted: Shape,
    snapshot: Snapshot,
    placed: Mapping[Holding, Holding],
    booting: bool,
) -> Outlook:
    """`placed` maps the guests' holdings to the same with their cards filled in."""
    address = card.gpu.address
    own = [each for each in placed.values() if each.card == address]
    outlook = Outlook(card, wanted, State.APPLIED)
    if address in snapshot.health.silent or not card.gpu.complete:
        return _waiting(outlook, "It does not answer, or cannot be read whole.")
    try:
        card = replace(card, held=restoring.held_vgpus(card, own, wanted, snapshot))
        outlook = replace(outlook, card=card)
        aim = restoring.shape_for_guests(card, own, wanted)
        found = planner.plan(card, aim) if aim else []
        restores = bool(found) and not takes_from_guests(card, found)
        if not restores:
            card = replace(card, held=tuple(v for v in card.held if v in vgpus_on(card.gpu)))
            aim, found = wanted, planner.plan(card, wanted)
    except NotReady as error:
        return replace(_waiting(outlook, str(error)), driver_is_late=True)
    except AgentError as error:
        return refused(outlook, error)
    if not found:
        return outlook
    asker, unit = _asker(card, found, placed, restores, booting, snapshot), Unit((address,))
    if steps.BindVfio() in found:
        unit = usage.group_of(snapshot.usage, card.gpu)
    if obstacles := usage.why_not_reconfigure(snapshot.usage, unit, asker):
        return _held(replace(outlook, card=card), found, obstacles)
    actions = dict.fromkeys(steps.describe(each)[0] for each in found)
    return Outlook(
        card,
        wanted,
        State.FAILED if card.record.failure else State.DRIFTED,
        card.record.failure or f"To do: {', '.join(actions)}.",
        aim,
        tuple(found),
        needs_fence=True,
        can_be_raced=Topic.ALLOCATIONS not in asker.does_without,
    )


def held_back(outlook: Outlook, obstacle: Obstacle) -> Outlook:
    """Return the outlook of a card that is ready but for this obstacle."""
    return replace(_waiting(outlook, str(obstacle.error())), aim=None, steps=())


def refused(outlook: Outlook, error: AgentError) -> Outlook:
    """Return the outlook of a card that is not to be touched at all."""
    return Outlook(outlook.card, outlook.wanted, State.FAILED, str(error))


def _waiting(outlook: Outlook, message: str) -> Outlook:
    return replace(outlook, state=State.WAITING, message=message)


def _held(outlook: Outlook, found: Sequence[Step], obstacles: Sequence[Obstacle]) -> Outlook:
    """Fence a held card so that it empties, unless only the number of its vGPUs is off.

    Nova creates mdevs as it needs them, which must not cost a card its place in scheduling.
    """
    counts = outlook.wanted.vgpus if outlook.wanted else None
    wants = vgpu_types.resolve(counts or {}, vgpu_types.known(outlook.card, ask_driver=False))
    only_adds = all(isinstance(each, steps.CreateVgpu | steps.CreateInstance) for each in found)
    only_trims = all(
        isinstance(each, steps.Undefine)
        or (isinstance(each, steps.RemoveVgpu) and any(w.covers(each.vgpu.type) for w in wants))
        for each in found
    )
    is_held = any(not usage.is_doubt(each) for each in obstacles)
    causes = " ".join(str(each.error()) for each in obstacles)
    return replace(
        _waiting(outlook, causes),
        needs_fence=is_held and not (only_adds or only_trims),
        is_held=is_held,
    )


def takes_from_guests(card: Card, found: Sequence[Step]) -> bool:
    return any(isinstance(each, steps.RemoveVgpu) and each.vgpu in card.held for each in found)


def _asker(
    card: Card,
    found: Sequence[Step],
    placed: Mapping[Holding, Holding],
    restores: bool,
    booting: bool,
    snapshot: Snapshot,
) -> Asker:
    gpu = card.gpu
    undoes = any(isinstance(each, steps.UNDOING) for each in found) or (
        is_passthrough_driver(gpu.driver) and not booting
    )
    beside_guests = all(isinstance(each, steps.BESIDE_GUESTS) for each in found)
    # Nothing can be built on a card that has no vGPU types, no VFs, and is not given out whole.
    given_whole = AuditContext(snapshot, builds=True).passed_through(gpu)
    is_bare = not (gpu.has_vgpu or gpu.vfs or given_whole)
    rebinds = found == [steps.BindVfio()] and card.record.shape == Shape(passthrough=True)
    comes_back = restores or is_bare or rebinds
    unknown = {Topic.ALLOCATIONS} if booting or (comes_back and not undoes) else set()
    if booting and not undoes:
        unknown |= {Topic.GUESTS, Topic.PODS}

    def ignores(holding: Holding) -> bool:
        known = placed.get(holding, holding)
        if known.card != gpu.address:
            return known is not holding or (known.is_unplaced and not undoes)
        if holding.holder.kind is HolderKind.GUEST:
            return restores and (beside_guests or not holding.holder.running)
        return restores and not undoes and holding.holder.kind is HolderKind.ALLOCATION

    return Asker(does_without=frozenset(unknown), ignores=ignores)
