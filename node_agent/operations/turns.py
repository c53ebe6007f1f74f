"""Onboarding and decommissioning change the host, and must not interleave."""

from node_agent.model.errors import Refused
from node_agent.state.store import Turn

OPERATION = Turn(
    "operation",
    15.0,
    lambda: Refused(
        "OperationInProgress",
        "Another lifecycle operation is running on this host",
        "Try again when it has ended.",
    ),
)
