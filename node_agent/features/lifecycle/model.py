"""The onboarding checks' results, and Evictions."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from node_agent.model.pci import PciAddress


class Result(enum.StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    device: PciAddress | None
    result: Result
    message: str
    """A failure's ends with the remedy."""


@dataclass(frozen=True, slots=True)
class Eviction:
    name: str
    conditions: Mapping[str, dict[str, Any]]

    @property
    def is_running(self) -> bool:
        return self.conditions.get("Evicting", {}).get("status") != "False"
