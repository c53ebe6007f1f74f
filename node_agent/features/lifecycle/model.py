"""The onboarding checks' results, and Evictions."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from node_agent.model.pci import PciAddress


class Result(enum.StrEnum):
    """The result of one onboarding check."""

    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True, slots=True)
class Check:
    """One onboarding check of a GPU, or of the host if `device` is None."""

    name: str
    device: PciAddress | None
    result: Result
    message: str
    """What was found. After a failure, it ends with the remedy."""


@dataclass(frozen=True, slots=True)
class Eviction:
    """An Eviction object of this host, with its conditions by type."""

    name: str
    conditions: Mapping[str, dict[str, Any]]

    @property
    def is_running(self) -> bool:
        return self.conditions.get("Evicting", {}).get("status") != "False"
