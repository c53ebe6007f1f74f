"""What would cure a card's faults."""

from node_agent.model.health import Advice, NextStep
from node_agent.model.history import ABSENT_AT_BOOT, Card, Fault, Lasts
from node_agent.model.pci import MORE_ADDRESS_SPACE
from node_agent.model.reasons import FaultReason
from node_agent.policy.health import faults, xids

# A reset retires the memory that has failed. NVIDIA takes a card back once that no longer works.
_RETIRABLE = (faults.DOUBLE_BIT, "Xid48", "Xid140", "Xid171", "UncorrectableError")
_NEED_A_REBOOT = (FaultReason.GONE, FaultReason.RESET_FAILED, FaultReason.NO_ADDRESS_SPACE)
_NO_POWER = "Xid54"
_OF_THE_LINK = ("FatalPcieError", "PcieErrors")


def for_card(card: Card) -> Advice | None:
    """Return the gravest step that any of its faults calls for, or None if it is not Unhealthy."""
    return max(map(_for_fault, card.unhealthy), key=list(Advice).index, default=None)


def next_step(card: Card) -> NextStep | None:
    """Return what a person should do about the card's faults, or None if it has none."""
    reasons, address, advice = {each.reason for each in card.faults}, card.address, for_card(card)
    lasting = {each.reason for each in card.unhealthy if each.lasts is Lasts.UNTIL_UNFENCE}
    clear = f"run `node-agent unfence {address} --clear-faults`"
    place = f"in slot {card.slot}" if card.slot else f"at {address}"
    reseat = f"Drain the host, switch it off, and reseat the card {place} and its power cables."
    if lasting - {*_RETIRABLE, _NO_POWER}:
        report = f"`node-agent history {address} --report` prints what its vendor will ask for."
        return NextStep("return", f"Move any guests off it, and replace the card {place}. {report}")
    if _NO_POWER in lasting:
        return NextStep("reseat", f"{reseat} Then {clear}.")
    if reasons & {FaultReason.GONE, FaultReason.OFF_BUS} and card.counters.get(ABSENT_AT_BOOT):
        return NextStep("reseat", f"A reboot has not brought it back. {reseat}")
    if FaultReason.NO_ADDRESS_SPACE in reasons:
        return NextStep("reboot", f"Drain the host. {MORE_ADDRESS_SPACE}")
    if FaultReason.UNBIND_STUCK in reasons:
        stop = "Stop the process that `fuser -v /dev/nvidia*` names, and the unbind ends."
        return NextStep("wait", f"{stop} If it cannot be stopped, drain the host and reboot it.")
    # The service may still try to bring such a card back, but a person cannot count on that.
    is_silent = reasons & {FaultReason.OFF_BUS, FaultReason.INACCESSIBLE}
    if is_silent or Advice.REBOOT in map(_for_fault, card.unhealthy):
        return NextStep("reboot", "Drain the host, and power-cycle it.")
    reset = f"Move any guests off it, and run `node-agent reset {address}`"
    if lasting:
        again = "If the error comes back, replace the card."
        retires = "which retires the bad memory and leaves the fault on record"
        return NextStep("reset", f"{reset}, {retires}. Then {clear}. {again}")
    if advice is Advice.RESET:
        return NextStep("reset", f"{reset}.")
    if faults.LINK_NARROWED in reasons or (card.relapses and reasons.intersection(_OF_THE_LINK)):
        return NextStep("reseat", reseat)
    if advice:
        return NextStep(
            "wait", "It returns once the fault has ended. If that lasts, move its guests."
        )
    return NextStep("wait", "It stays schedulable. Watch it.") if reasons else None


def _for_fault(fault: Fault) -> Advice:
    if fault.lasts is Lasts.UNTIL_UNFENCE:
        return Advice.REPLACE
    if fault.reason in _NEED_A_REBOOT or fault.message.endswith(xids.REBOOT):
        return Advice.REBOOT
    if fault.lasts is Lasts.UNTIL_RESET or fault.reason == FaultReason.OFF_BUS:
        return Advice.RESET
    return Advice.WAIT
