"""`sync` makes one pass of the service, and `withdraw` takes back what it has published."""

from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import ChangeArguments, route


class WithdrawArguments(ChangeArguments):
    """How much is to be taken back."""

    providers: Annotated[bool, Meta(description="Delete the agent's own providers too.")] = False
    force: Annotated[bool, Meta(description="Make fenced GPUs schedulable too.")] = False


@route("POST", "/v1/sync", slot_seconds=0)
def sync(agent: Agent, arguments: ChangeArguments) -> Changes:
    """Bring the Hypervisor and Placement in sync with the host now."""
    return agent.reconcile(with_features=True).changes


@route("POST", "/v1/withdraw", slot_seconds=0)
def withdraw(agent: Agent, arguments: WithdrawArguments) -> Changes:
    """Take back the agent's traits and status. Fenced GPUs stay out of scheduling."""
    publishing = agent.publishing
    with agent.changes.collecting() as result:
        with agent.store.update() as state:
            state.withdrawn = True  # A service that still runs must not put it all back.
        publishing.withdraw(result, arguments.providers, arguments.force)
    return result
