"""What would cure a card's faults."""

from node_agent.model.health import Advice
from node_agent.model.history import GONE, OFF_BUS, RESET_FAILED, Card, Fault, Lasts
from node_agent.policy.health import xids


def for_card(card: Card) -> Advice | None:
    """Return the gravest step that any of its faults calls for, or None if it is not Unhealthy."""
    return max(map(_for_fault, card.unhealthy), key=list(Advice).index, default=None)


def _for_fault(fault: Fault) -> Advice:
    if fault.lasts is Lasts.UNTIL_UNFENCE:
        return Advice.REPLACE
    if fault.reason in (GONE, RESET_FAILED) or fault.message.endswith(xids.REBOOT):
        return Advice.REBOOT
    if fault.lasts is Lasts.UNTIL_RESET or fault.reason == OFF_BUS:
        return Advice.RESET
    return Advice.WAIT
