"""What the lifecycle acquires cards for, and the operator's Eviction objects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from node_agent.model.task import Impact, Purpose, Reach
from node_agent.model.usage import LEAVING

TESTING = Purpose("onboarding", "onboarding", "It is being tested", Impact.TEST, Reach.GROUP)
RETIRING = Purpose("decommission", LEAVING, "Its host is leaving", Impact.RETIRE, Reach.CARD)

STOP_START = "GPUStopStartRequired"
"""This condition is set only on an Eviction."""


@dataclass(frozen=True, slots=True)
class Eviction:
    """An Eviction object of this host, with its conditions by type."""

    name: str
    conditions: Mapping[str, dict[str, Any]]

    @property
    def is_running(self) -> bool:
        return self.conditions.get("Evicting", {}).get("status") != "False"
