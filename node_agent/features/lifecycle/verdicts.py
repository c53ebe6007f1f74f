"""Stores the lifecycle's conditions. The Hypervisor's publisher reads them from the state."""

import logging

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.model.outcome import Verdict

LOG = logging.getLogger(__name__)


def record(agent: Agent, condition: str, verdict: Verdict | None) -> None:
    """Store and log a condition's verdict if it is new, or remove the condition for None."""
    before = agent.store.read().lifecycle.verdicts.get(condition)
    if verdict == before:
        return
    with agent.store.update() as state:
        if verdict:
            state.lifecycle.verdicts[condition] = verdict
        else:
            state.lifecycle.verdicts.pop(condition, None)
    if verdict:
        log_if_new(condition, before, verdict)


def log_if_new(condition: str, before: Verdict | None, verdict: Verdict) -> None:
    if verdict != before:
        level = logging.INFO if verdict.ok else logging.WARNING
        LOG.log(level, "%s: %s", condition, verdict.message)


def publish(agent: Agent) -> list[str]:
    """Publish the verdict that an operation has just saved, and return warnings."""
    agent.scanner.refresh()
    result = Changes.none(agent.dry_run)
    agent.publishing.publish_status(result)
    return [failure.message for failure in result.errors]
