"""Takes a card's vGPUs and VFs down for a reset, and builds them again, with or without a layout.

The caller has fenced the card, and has seen that nobody holds it.
"""

from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.features.layout.actions import LAG_SECONDS, Actions
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import Card, NotReady, Shape, Vgpu, vgpus_on
from node_agent.features.layout.policy import describing, planner, remembering, steps, target
from node_agent.features.layout.reshaping import Reshaping
from node_agent.features.layout.state import RecordFile
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu


def shape_of(agent: Agent, gpu: Gpu) -> Shape | None:
    """Return what the card would lose with its driver, or None if that is nothing."""
    if not target.is_on_host_driver(gpu):
        return Shape(vfs=len(gpu.vfs)) if gpu.vfs else None
    card = _card(agent, gpu)
    try:
        shape = describing.actual(card, ask_driver=True)
    except AgentError:  # A faulty card's driver may not answer.
        shape = replace(describing.actual(card, ask_driver=False), mig=_last_mig(card))
    return shape if shape.as_entry() else None


def check(agent: Agent, gpu: Gpu) -> None:
    """Raise if a program is missing that `strip` and `rebuild` need."""
    if gpu.vfs:
        Actions(agent, Inspector(agent).programs, gpu).check([steps.DisableVfs()])


def strip(agent: Agent, gpu: Gpu) -> None:
    actions = Actions(agent, Inspector(agent).programs, gpu)
    actions.take([*map(steps.RemoveVgpu, vgpus_on(gpu))])
    if gpu.vfs:
        actions.take([steps.DisableVfs()])


def rebuild(agent: Agent, gpu: Gpu, shape: Shape, vgpus: tuple[Vgpu, ...]) -> None:
    """Give the card its shape again, with the same vGPUs on the same functions."""
    inspector, card = Inspector(agent), _card(agent, gpu)
    card = replace(card, record=replace(remembering.with_types(card), vgpus=vgpus, touched=True))

    def can_be_planned() -> bool:
        try:
            planner.plan(inspector.again(card), shape)
        except NotReady:
            return False
        return True

    agent.machine.wait_until(can_be_planned, min(LAG_SECONDS, agent.machine.timeout))
    card = inspector.again(card)
    if failure := Reshaping(agent, inspector, card, shape).run(planner.plan(card, shape)).failure:
        raise Refused("LayoutNotRestored", f"It cannot be made {shape} again. {failure}", "")


def _card(agent: Agent, gpu: Gpu) -> Card:
    return Inspector(agent).card(
        gpu, agent.snapshot(), RecordFile(agent.settings.state_path).read()
    )


def _last_mig(card: Card) -> dict[str, int] | None:
    last = card.record.shape
    return dict(last.mig) if last and last.mig is not None else None
