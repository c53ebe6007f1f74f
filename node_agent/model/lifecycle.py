"""How far the host has come in its lifecycle."""

import enum
from dataclasses import dataclass, field

from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress


class Decommission(enum.StrEnum):
    STARTED = "started"
    DONE = "done"


@dataclass(slots=True)
class Lifecycle:
    decommission: Decommission | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """The operations' last results, by the condition that shows them."""
    onboarding: str | None = None
    """The operator's onboarding that needs no further answer."""
    test_mdevs: dict[str, PciAddress] = field(default_factory=dict)
    """Their parents, by UUID."""
