"""When the service tries to repair a card, and what a reset does to its faults."""

from collections.abc import Sequence
from dataclasses import replace

from node_agent.features.cleaning.model import Attempt
from node_agent.model.gpu import Health
from node_agent.model.health import Advice
from node_agent.model.history import Card, Fault, Lasts
from node_agent.model.reasons import FaultReason
from node_agent.model.text import listed, one_line

_DAY = 86400.0
_WEEK = 7 * _DAY


def reasons_of(card: Card) -> tuple[str, ...]:
    return tuple(fault.reason for fault in card.unhealthy)


def next_step(
    card: Card, attempts: Sequence[Attempt], boot: str | None, limit: int, now: float
) -> tuple[Advice, str]:
    """Return RESET, or what a person must do instead and why, for faults that call for a reset."""
    faults = set(reasons_of(card))
    same = [attempt for attempt in recent(attempts, now) if faults.intersection(attempt.faults)]
    names = listed(sorted(faults))
    if any(attempt.passed is False and attempt.boot != boot for attempt in same):
        return Advice.REPLACE, f"{names} has come back after a reset and a reboot"
    if any(attempt.passed is not None and now - attempt.time < _DAY for attempt in same):
        return Advice.REBOOT, f"{names} has come back after a reset"
    if sum(now - attempt.time < _DAY for attempt in attempts) >= limit:
        return Advice.REBOOT, f"It has {names}, and has used up its repairs for the day"
    return Advice.RESET, ""


def recent(attempts: Sequence[Attempt], now: float) -> tuple[Attempt, ...]:
    return tuple(attempt for attempt in attempts if now - attempt.time < _WEEK)[-50:]


def without_cured_faults(card: Card) -> Card:
    return replace(card, faults=tuple(f for f in card.faults if f.lasts is not Lasts.UNTIL_RESET))


def without_hold_down(card: Card, now: float) -> Card:
    return replace(card, hold=None, lifted_at=now) if card.hold and not card.unhealthy else card


def given_up(card: Card, advice: Advice, why: str, now: float) -> Card:
    """Return the card with a fault that says what to do. A reboot ends one that asks for it."""
    cause = one_line(why, 150).rstrip(".")
    if advice is Advice.REPLACE:
        message = f"{cause}, so replace the card"
        fault = Fault(
            FaultReason.KEEPS_FAILING, message, Health.UNHEALTHY, Lasts.UNTIL_UNFENCE, now
        )
    else:
        message = f"{cause}, so reboot the host"
        fault = Fault(FaultReason.RESET_FAILED, message, Health.UNHEALTHY, Lasts.UNTIL_RESET, now)
    others = (earlier for earlier in card.faults if earlier.reason != fault.reason)
    return replace(card, faults=(fault, *others))
