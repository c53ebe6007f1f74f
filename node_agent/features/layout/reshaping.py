"""Takes one card to its shape: a kind of step, then a new reading and a new plan, and so on.

The plan is the read-back, and it is also how the next run finishes what a crash has left.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from node_agent.agent.agent import Agent
from node_agent.features.layout.actions import LAG_SECONDS, Actions
from node_agent.features.layout.inspection import Inspector
from node_agent.features.layout.model import Card, Shape, vgpus_on
from node_agent.features.layout.policy import card_plan, planner, remembering, restoring, steps
from node_agent.features.layout.policy.steps import Step
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu
from node_agent.model.outcome import Change
from node_agent.model.reasons import Reason


def change_of(gpu: Gpu, step: Step) -> Change:
    action, detail = steps.describe(step)
    return Change("host", action, str(gpu.address), detail)


class Reshaping:
    """One attempt on one card, whose task has begun."""

    def __init__(self, agent: Agent, inspector: Inspector, card: Card, target: Shape) -> None:
        self.card = card
        """The card as it was last read."""
        self._agent = agent
        self._inspector = inspector
        self._target = target

    def run(self, plan: Sequence[Step]) -> None:
        """Take steps until none is left, or raise."""
        taken: set[Step] = set()
        while plan:
            if isinstance(plan[0], steps.CreateLater):
                plan = self._await_types(plan[0])
                continue
            _, same_kind = next(itertools.groupby(plan, type))
            batch = list(same_kind)
            actions = Actions(self._agent, self._inspector.programs, self.card.gpu)
            plan = self._take(actions, batch)
            taken.update(batch)
            if ineffective := next((step for step in plan if step in taken), None):
                output = f" {actions.last_output}." if actions.last_output else ""
                what = " ".join(steps.describe(ineffective)).strip()
                cause = f"The step `{what}` has had no effect.{output}"
                raise Refused("StepIneffective", cause, "See the kernel log.")

    def _take(self, actions: Actions, batch: Sequence[Step]) -> list[Step]:
        """Take steps of one kind, and return the plan that is left.

        A step's error counts only if the card still lacks something afterwards.
        """
        if card_plan.takes_from_guests(self.card, batch):
            cause = "A guest's vGPU is in the way"
            raise Refused(Reason.GUESTS_HOLD_GPUS, cause, "Move the guest.")
        failure = None
        try:
            actions.take(batch)
        except AgentError as error:
            failure = error
        try:
            plan = self._plan_again()
        except AgentError as error:
            raise failure or error from None
        has_failed = bool(failure and plan)
        for step in batch:
            if self._has_happened(step, plan, has_failed):
                self._agent.changes.report(change_of(self.card.gpu, step))
        if failure and has_failed:
            raise failure
        return plan

    def _has_happened(self, step: Step, plan: Sequence[Step], has_failed: bool) -> bool:
        if isinstance(step, steps.CreateVgpu):
            return step.vgpu in vgpus_on(self.card.gpu)
        if isinstance(step, steps.EnableVfs) and has_failed:
            return False  # The VFs may be there, and lack their vGPU types.
        return step not in plan

    def _plan_again(self) -> list[Step]:
        card = self._inspector.read_again(self.card)
        record = remembering.with_types(card)
        self.card = replace(card, record=record, held=restoring.held_as_shown(card))
        return planner.plan(self.card, self._target)

    def _await_types(self, step: steps.CreateLater) -> list[Step]:
        deadline = time.monotonic() + min(LAG_SECONDS, self._agent.machine.timeout)
        while time.monotonic() < deadline:
            time.sleep(0.25)
            plan = self._plan_again()
            if plan[:1] != [step]:
                return plan
        remedy = "Check the type's name, and that the vGPU manager runs."
        raise Refused("NoVgpuTypes", f"It does not offer {step.what}", remedy)
