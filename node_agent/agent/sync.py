"""`sync`, `withdraw` and `downgrade`: one pass of the service, and two ways to leave."""

from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import ChangeArguments, route
from node_agent.model.outcome import Change
from node_agent.model.text import listed
from node_agent.policy.health import manual
from node_agent.policy.inventories import moves_over_capacity
from node_agent.state.record import PREVIOUS_RELEASES_VERSION


class WithdrawArguments(ChangeArguments):
    """How much is to be taken back."""

    providers: Annotated[bool, Meta(description="Delete the agent's own providers too.")] = False
    force: Annotated[bool, Meta(description="Make fenced GPUs schedulable too.")] = False


@route("POST", "/v1/sync", slot_seconds=0)
def sync(agent: Agent, arguments: ChangeArguments) -> Changes:
    """Bring the Hypervisor and Placement in sync with the host now."""
    return agent.reconcile(with_features=True)[1]


@route("POST", "/v1/withdraw", slot_seconds=0)
def withdraw(agent: Agent, arguments: WithdrawArguments) -> Changes:
    """Take back the agent's traits and status. Fenced GPUs stay out of scheduling."""
    publishing = agent.publishing
    with agent.collecting() as result:
        agent.set_withdrawn(True)  # A service that still runs must not put it all back.
        publishing.withdraw(result, arguments.providers, arguments.force)
    return result


def downgrade(agent: Agent) -> Changes:
    """Leave the traits, the fences and the state in a form that the previous release takes over."""
    with agent.collecting() as result:
        usage = agent.reread(allocations=True).usage
        held = {each.card for each in usage.holdings} & agent.store.read().history.fenced
        if held and not moves_over_capacity(agent.settings.nova.release):
            result.warnings.append(
                f"The previous release reserves all of {listed(sorted(filter(None, held)))}. "
                "Before Placement 2025.2, its guests can then not be moved, so move them first."
            )
        if result.attempt(lambda: agent.publishing.hand_over(result)):
            with agent.store.update() as state:
                state.history = manual.as_fences_by_hand(state.history)
            agent.store.save_as(PREVIOUS_RELEASES_VERSION)
            version = f"format {PREVIOUS_RELEASES_VERSION}"
            agent.report(Change("state", "rewrite", agent.settings.state_path, f"in {version}"))
    return result
