"""Reports cards whose cleaning has failed, will not happen, or has come too late."""

from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.pci import PciAddress
from node_agent.model.text import listed
from node_agent.model.usage import Usage
from node_agent.model.use import Stage, Use
from node_agent.policy import reuse
from node_agent.policy.doctor.context import AuditContext


def check(context: AuditContext) -> Iterator[Finding]:
    snapshot = context.snapshot
    for card, use in reuse.awaiting(snapshot).items():
        clean = f"run `node-agent clean {card}`."
        if use.stage is Stage.FAILED:
            message = f"{card} has failed its cleaning, and is not offered. {use.note}"
            remedy = f"See `node-agent history {card}`, mend the cause, and {clean}"
            if use.retry_at is not None and snapshot.usage.cleaner:
                remedy += " The service also tries again by itself, ever more seldom."
            yield Finding(Code.CLEANING_FAILED, card, message, remedy)
        elif found := _why_unattended(snapshot.usage, card, use):
            message = f"{card} is reserved until it is cleaned. {found[0]}"
            yield Finding(Code.CLEANING_UNATTENDED, card, message, f"{found[1]}, or {clean}")
    for card, use in snapshot.uses.items():
        if len(use.guests) > 1 and not use.awaits_cleaning:
            message = (
                f"{card} has gone from guest to guest without a cleaning: {listed(use.guests)}."
            )
            remedy = "Only Nova's one_time_use, from 2025.2, rules that out."
            yield Finding(Code.GPU_REUSED_UNCLEANED, card, message, remedy)


def _why_unattended(usage: Usage, card: PciAddress, use: Use) -> tuple[str, str] | None:
    """Return the cause and the remedy, if the agent is not about to clean the card."""
    if usage.cleaner is None:
        return "The agent does not clean.", "Unless another program does, set [cleaning] enabled"
    if not usage.cleaner.is_running:
        return "The agent's service is not running.", "Start it"
    if use.note:
        return f"That cannot begin: {use.note}", "Mend that"
    return None
