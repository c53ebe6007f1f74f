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
from node_agent.features.layout.model import Card, CardRecord, Shape, vgpus_on
from node_agent.features.layout.policy import outlook, planner, remembering, restoring, steps
from node_agent.features.layout.policy.steps import Step
from node_agent.model.errors import AgentError, Refused
from node_agent.model.gpu import Gpu
from node_agent.model.outcome import Change
from node_agent.model.reasons import Reason


def change_of(gpu: Gpu, step: Step) -> Change:
    action, detail = steps.describe(step)
    return Change("host", action, str(gpu.address), detail)


class Reshaping:
    """One attempt on one card, which is fenced, free, and recorded as touched."""

    def __init__(self, agent: Agent, inspector: Inspector, card: Card, aim: Shape) -> None:
        self._agent, self._inspector, self._card, self._aim = agent, inspector, card, aim

    def run(self, plan: Sequence[Step]) -> CardRecord:
        """Return the card's new record, which has the failure if there was one."""
        try:
            self._follow(plan)
        except AgentError as error:
            return replace(self._card.record, failure=str(error), changed_at=time.time())
        vgpus = tuple(vgpus_on(self._card.gpu))
        done = replace(self._card.record, touched=False, failure=None, changed_at=time.time())
        return replace(done, vgpus=vgpus)

    def _follow(self, plan: Sequence[Step]) -> None:
        taken: set[Step] = set()
        while plan:
            if isinstance(plan[0], steps.CreateLater):
                plan = self._await_types(plan[0])
                continue
            batch = list(next(itertools.groupby(plan, type))[1])
            if outlook.takes_from_guests(self._card, batch):
                raise Refused(
                    Reason.GUESTS_HOLD_GPUS, "A guest's vGPU is in the way", "Move the guest."
                )
            actions, failure = Actions(self._agent, self._inspector.programs, self._card.gpu), None
            try:
                actions.take(batch)
            except AgentError as error:
                failure = error
            try:
                plan = self._plan_again()
            except AgentError as error:
                raise failure or error from None
            for step in (each for each in batch if self._has_happened(each, plan, failure)):
                self._agent.report(change_of(self._card.gpu, step))
            if failure and plan:
                raise failure
            taken.update(batch)
            if undone := next((each for each in plan if each in taken), None):
                said = f" {actions.last_output}." if actions.last_output else ""
                what = " ".join(steps.describe(undone)).strip()
                cause = f"The step `{what}` has had no effect.{said}"
                raise Refused("StepIneffective", cause, "See the kernel log.")

    def _has_happened(self, step: Step, plan: Sequence[Step], failure: AgentError | None) -> bool:
        if isinstance(step, steps.CreateVgpu):
            return step.vgpu in vgpus_on(self._card.gpu)
        return step not in plan and not (failure and plan and isinstance(step, steps.EnableVfs))

    def _plan_again(self) -> list[Step]:
        card = self._inspector.again(self._card)
        self._card = replace(
            card, record=remembering.with_types(card), held=restoring.held_as_shown(card)
        )
        return planner.plan(self._card, self._aim)

    def _await_types(self, step: steps.CreateLater) -> list[Step]:
        deadline = time.monotonic() + min(LAG_SECONDS, self._agent.machine.timeout)
        while time.monotonic() < deadline:
            time.sleep(0.25)
            if (plan := self._plan_again())[:1] != [step]:
                return plan
        cause = f"It does not offer {step.what}"
        raise Refused(
            "NoVgpuTypes", cause, "Check the type's name, and that the vGPU manager runs."
        )
