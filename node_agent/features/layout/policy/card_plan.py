"""Says of one card what is to be done, and what that would do to its users."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from node_agent.features.layout.model import (
    RESHAPING,
    Card,
    NotReady,
    Shape,
    State,
    vgpus_on,
)
from node_agent.features.layout.policy import planner, restoring, steps, vgpu_types
from node_agent.features.layout.policy.steps import Step
from node_agent.model.errors import AgentError
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.task import Impact, Purpose, Reach, TaskStage
from node_agent.model.usage import Holding, Obstacle, Topic
from node_agent.policy import obstacles

_CONFIRMING = replace(RESHAPING, impact=Impact.TIDY, reach=Reach.FREE_PARTS)
"""The purpose for a card whose change was cut short after its last step."""


@dataclass(frozen=True, slots=True)
class CardPlan:
    """A card's state against its layout, and the steps that may be taken now."""

    card: Card
    wanted: Shape | None
    state: State
    message: str = ""
    target: Shape | None = None
    """What `steps` lead to. It differs from `wanted` while guests get their devices back."""
    steps: tuple[Step, ...] = ()
    purpose: Purpose | None = None
    """What to acquire the card for. It is None if nothing is to be done, or may be."""
    is_held: bool = False
    must_empty: bool = False
    """Whether it must stay out of scheduling until its holders have left."""
    driver_is_late: bool = False
    is_busy: bool = False
    """Whether a task is running on it, which will end by itself."""
    has_shape: bool = False
    """Whether the card itself is as its layout wants, whatever Nova offers of it."""
    nova_lag: str | None = None
    """What Nova has yet to do before the card may be sold again."""
    stale_providers: tuple[str, ...] = ()
    """The UUIDs of providers that Nova has left behind, if nothing else is wrong."""

    @property
    def address(self) -> PciAddress:
        return self.card.gpu.address

    @property
    def is_in_layout(self) -> bool:
        return self.state in (State.APPLIED, State.UNMANAGED)

    @property
    def is_new_shape(self) -> bool:
        """Whether its steps lead to a shape that it did not have last, as after a reboot."""
        return self.target is not None and self.target == self.wanted != self.card.record.shape

    @property
    def only_awaits_nova(self) -> bool:
        is_done = self.has_shape or self.wanted is None
        return is_done and self.nova_lag is not None and self.state is State.WAITING

    @property
    def is_in_doubt(self) -> bool:
        """Whether it waits, but not for a holder. Its fence then stays as it is."""
        return self.state is State.WAITING and not self.is_held


def plan_card(
    card: Card, wanted: Shape | None, snapshot: Snapshot, of_guests: Sequence[Holding]
) -> CardPlan:
    """Plan the card's steps. Nobody has been asked yet whether they may be taken.

    `of_guests` is what guests have of this card. Without `wanted`, they only get that back.
    """
    plan = CardPlan(card, wanted, State.APPLIED if wanted else State.UNMANAGED)
    if plan.address in snapshot.health.silent or not card.gpu.complete:
        return waiting(plan, "It does not answer, or cannot be read whole.") if wanted else plan
    try:
        card = replace(card, held=restoring.held_vgpus(card, of_guests, wanted, snapshot))
        plan = replace(plan, card=card)
        target = restoring.shape_for_guests(card, of_guests, wanted)
        if target is None and _may_have_unseen_guests(card, wanted, snapshot):
            target = card.record.shape
        if target and target.passthrough:  # Its guest has had it so, whatever the record says.
            card = replace(card, record=replace(card.record, shape=target))
        to_do = planner.plan(card, target) if target else []
        is_for_guests = bool(to_do) and not takes_from_guests(card, to_do)
        if not is_for_guests:
            present = vgpus_on(card.gpu)
            card = replace(plan.card, held=tuple(vgpu for vgpu in card.held if vgpu in present))
            target = wanted
            to_do = planner.plan(card, wanted) if wanted else []
    except NotReady as error:
        return replace(waiting(plan, str(error)), driver_is_late=True)
    except AgentError as error:
        return refused(plan, error)
    if not to_do:
        return _without_steps(plan)
    purpose = _purpose(card, to_do, is_for_guests, snapshot.is_booting)
    if not is_for_guests and _may_have_unseen_guests(card, wanted, snapshot):
        purpose = replace(purpose, impact=Impact.RESHAPE)
    actions = dict.fromkeys(steps.describe(step)[0] for step in to_do)
    state = State.FAILED if card.failure else State.DRIFTED
    message = card.failure or f"To do: {', '.join(actions)}."
    return CardPlan(card, wanted, state, message, target, tuple(to_do), purpose)


def held_back(plan: CardPlan, in_the_way: Sequence[Obstacle]) -> CardPlan:
    """Return the plan of a card that must wait for these obstacles."""
    is_held = any(obstacle.held_by for obstacle in in_the_way)
    # An order is for an idle card, so one that has just got a tenant stays on sale.
    is_due = plan.wanted is not None and not plan.card.has_new_order
    return replace(
        waiting(plan, str(obstacles.refusal(in_the_way))),
        is_held=is_held,
        must_empty=is_held and is_due and not _only_changes_count(plan),
        is_busy=any(obstacle.reason == Reason.CARD_BUSY for obstacle in in_the_way),
    )


def refused(plan: CardPlan, error: AgentError) -> CardPlan:
    """Return the plan of a card that is not to be touched at all."""
    return CardPlan(plan.card, plan.wanted, State.FAILED, str(error), nova_lag=plan.nova_lag)


def waiting(plan: CardPlan, message: str) -> CardPlan:
    return CardPlan(plan.card, plan.wanted, State.WAITING, message, nova_lag=plan.nova_lag)


def takes_from_guests(card: Card, to_do: Sequence[Step]) -> bool:
    return any(isinstance(step, steps.RemoveVgpu) and step.vgpu in card.held for step in to_do)


def _may_have_unseen_guests(card: Card, wanted: Shape | None, snapshot: Snapshot) -> bool:
    """Whether a new shape at boot could take from guests what they had before the reboot."""
    if not (snapshot.is_booting and Topic.GUESTS in snapshot.usage.unknown):
        return False
    was_set_up = card.record.shape is not None or snapshot.host.libvirt.lacks_guests
    return was_set_up and wanted != card.record.shape


def _without_steps(plan: CardPlan) -> CardPlan:
    """Return the plan of a card that has its shape. Its last change may not have ended."""
    task = plan.card.task
    was_for_guests = task and task.impact in (Impact.RESTORE, Impact.MAKE_ROOM)
    if plan.wanted is None and plan.card.is_half_changed and not was_for_guests:
        message = "A change was left half done. If it is fit for a guest, run `unfence --force`."
        return replace(plan, message=message)
    if plan.card.is_half_changed:
        message = "To do: lift the fence of its last change."
        return replace(plan, state=State.DRIFTED, message=message, purpose=_CONFIRMING)
    if plan.wanted and task and task.stage is TaskStage.RELEASING:
        plan = waiting(plan, "It has its layout, but Placement may still keep it reserved.")
    return replace(plan, has_shape=plan.wanted is not None)


def _only_changes_count(plan: CardPlan) -> bool:
    """Whether only the number of its vGPUs is off.

    Nova creates mdevs as it needs them, which must not cost a card its place in scheduling.
    """
    counts = plan.wanted.vgpus if plan.wanted else None
    wants = vgpu_types.resolve(counts or {}, vgpu_types.known(plan.card, ask_driver=False))

    def trims(step: Step) -> bool:
        if isinstance(step, steps.RemoveVgpu):
            return any(want.covers(step.vgpu.type) for want in wants)
        return isinstance(step, steps.Undefine)

    adds = all(isinstance(step, steps.CreateVgpu | steps.CreateInstance) for step in plan.steps)
    return adds or all(map(trims, plan.steps))


def _purpose(card: Card, to_do: Sequence[Step], is_for_guests: bool, is_booting: bool) -> Purpose:
    """Describe what the steps do to the card, which is what the core's rules go by."""
    leaves_vfio = is_passthrough_driver(card.gpu.driver) and not is_booting
    takes_away = leaves_vfio or any(isinstance(step, steps.UNDOING) for step in to_do)
    was_passed_through = card.record.shape == Shape(passthrough=True)
    gives_back = is_for_guests or (was_passed_through and list(to_do) == [steps.BindVfio()])
    if gives_back:
        impact = Impact.MAKE_ROOM if takes_away else Impact.RESTORE
    else:
        impact = Impact.RESHAPE if takes_away else Impact.SET_UP
    return replace(RESHAPING, impact=impact, reach=_reach(card, to_do))


def _reach(card: Card, to_do: Sequence[Step]) -> Reach:
    if steps.BindVfio() in to_do:
        return Reach.GROUP
    if any(steps.unbinds(step, card.gpu) for step in to_do):
        return Reach.DRIVER
    if all(isinstance(step, steps.BESIDE_GUESTS) for step in to_do):
        return Reach.FREE_PARTS
    return Reach.CARD
