"""An order by which `reslice` gives one card another shape than its layout does."""

from dataclasses import dataclass

PASSTHROUGH = "passthrough"
"""What stands for a whole card, in place of a vGPU type."""
LAPSES_AFTER = 3600.0
"""An order on which its host has not begun within so many seconds is void."""


@dataclass(frozen=True, slots=True)
class Order:
    """One entry of the Hypervisor's shapes annotation."""

    card: str
    """The card's tag, which stays with it when it moves, and which a replacement does not get."""
    type: str
    """A vGPU type, of which the card is to carry as many as fit, or PASSTHROUGH."""
    by: str
    time: float


@dataclass(frozen=True, slots=True)
class Orders:
    """All orders for one host."""

    orders: tuple[Order, ...] = ()
