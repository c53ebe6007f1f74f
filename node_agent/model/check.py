"""The result of one check, as onboarding, cleaning and repair report it."""

import enum
from dataclasses import dataclass

from node_agent.model.pci import PciAddress


class Result(enum.StrEnum):
    """How a check has ended."""

    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True, slots=True)
class Check:
    """One check of a GPU, or of the host if `device` is None."""

    name: str
    device: PciAddress | None
    result: Result
    message: str
    """What was found. After a failure, it ends with the remedy."""
