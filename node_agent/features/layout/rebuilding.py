"""Takes a card's vGPUs and VFs down for a reset, and builds them again, with or without a layout.

This is all that other features use of this one. The caller has acquired the card.
"""

from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.agent.task import Task
from node_agent.documents import Document, convert, to_json
from node_agent.features.layout.actions import LAG_SECONDS, Actions
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import Card, NotReady, Shape, Vgpu, vgpus_on
from node_agent.features.layout.policy import describing, planner, remembering, steps, target
from node_agent.features.layout.programs import Programs
from node_agent.features.layout.reshaping import Reshaping
from node_agent.features.layout.state import StoredShape, StoredVgpu
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu
from node_agent.model.pci import PciAddress
from node_agent.model.plain_json import Json


class _Saved(Document):
    shape: StoredShape | None = None
    vgpus: tuple[StoredVgpu, ...] = ()


def save(agent: Agent, gpu: Gpu) -> Json:
    """Return the notes from which `rebuild` restores what the card would lose with its driver."""
    shape = _shape_of(agent, gpu)
    saved = convert({"shape": shape, "vgpus": vgpus_on(gpu)}, _Saved)
    return dict(to_json(saved))


def last_change(agent: Agent, card: PciAddress) -> float | None:
    record = Inspector(agent).record.read().cards.get(card)
    return record.changed_at if record else None


def check(agent: Agent, gpu: Gpu) -> None:
    """Raise if a program is missing that `strip` and `rebuild` need."""
    if gpu.vfs:
        Actions(agent, Programs(agent.settings), gpu).check([steps.DisableVfs()])


def strip(agent: Agent, gpu: Gpu) -> None:
    actions = Actions(agent, Programs(agent.settings), gpu)
    actions.take([*map(steps.RemoveVgpu, vgpus_on(gpu))])
    if gpu.vfs:
        actions.take([steps.DisableVfs()])


def rebuild(agent: Agent, gpu: Gpu, task: Task) -> None:
    """Give the card the shape in the task's notes, with the same vGPUs on the same functions."""
    saved = convert(task.notes, _Saved)
    if saved.shape is None:
        return
    shape = convert(saved.shape, Shape)
    inspector = Inspector(agent)
    card = _card(agent, gpu)
    record = replace(remembering.with_types(card), vgpus=convert(saved.vgpus, tuple[Vgpu, ...]))
    card = replace(card, record=record, task=task.record)

    def can_be_planned() -> bool:
        try:
            planner.plan(inspector.read_again(card), shape)
        except NotReady:
            return False
        return True

    agent.machine.wait_until(can_be_planned, min(LAG_SECONDS, agent.machine.timeout))
    card = inspector.read_again(card)
    plan = planner.plan(card, shape)
    try:
        Reshaping(agent, inspector, card, shape).run(plan)
    except AgentError as error:
        cause = f"It cannot be made {shape} again. {error}"
        raise Refused("LayoutNotRestored", cause, "") from None


def _shape_of(agent: Agent, gpu: Gpu) -> Shape | None:
    if not target.is_on_host_driver(gpu):
        return Shape(vfs=len(gpu.vfs)) if gpu.vfs else None
    card = _card(agent, gpu)
    try:
        shape = describing.actual(card, ask_driver=True)
    except AgentError:  # A faulty card's driver may not answer.
        last = card.record.shape
        shape = replace(describing.actual(card, ask_driver=False), mig=last.mig if last else None)
    return shape if shape.as_entry() else None


def _card(agent: Agent, gpu: Gpu) -> Card:
    inspector = Inspector(agent)
    return inspector.card(gpu, agent.snapshot(), inspector.record.read())
