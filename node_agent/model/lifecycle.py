"""How far the host has come in its lifecycle."""

import enum
from dataclasses import dataclass, field

from node_agent.model.outcome import Verdict
from node_agent.model.pci import PciAddress


class Decommission(enum.StrEnum):
    """The stage that a decommission has reached."""

    STARTED = "started"
    DONE = "done"


@dataclass(slots=True)
class Lifecycle:
    """The stored progress of onboarding and decommissioning."""

    decommission: Decommission | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """The operations' last results, by the condition that shows them."""
    onboarding: str | None = None
    """The id of the operator's last onboarding that needs no further answer."""
    fenced_for: str | None = None
    fenced_cards: frozenset[PciAddress] = frozenset()
    """The cards that have been fenced for the onboarding `fenced_for`. Each is fenced only once."""
    test_mdevs: dict[str, PciAddress] = field(default_factory=dict)
    """The parent of each mdev that a smoke test has created, by the mdev's UUID."""
