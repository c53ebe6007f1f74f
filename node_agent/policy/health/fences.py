"""When a fence is set, and when it is lifted."""

from collections.abc import Sequence
from dataclasses import replace

from node_agent.model.gpu import Health
from node_agent.model.health import HealthRules
from node_agent.model.history import Card, Fault, Hold, Lasts

_DAY = 86400.0
_MAX_DOUBLINGS = 20
_WORST_FIRST = (Lasts.WHILE_SEEN, Lasts.UNTIL_UNFENCE, Lasts.UNTIL_RESET, Lasts.UNTIL_QUIET)


def hold_down(card: Card, rules: HealthRules) -> float:
    """Return how long a recovered card stays fenced. Each relapse doubles it, up to a day."""
    doubled: float = rules.hold_down * 2 ** min(card.relapses, _MAX_DOUBLINGS)
    return min(doubled, max(_DAY, rules.hold_down))


def expiry(card: Card, fault: Fault, rules: HealthRules) -> float | None:
    if fault.lasts is not Lasts.UNTIL_QUIET:
        return None
    unhealthy = fault.health is Health.UNHEALTHY
    return fault.at + (hold_down(card, rules) if unhealthy else rules.hold_down)


def lifts_at(card: Card, rules: HealthRules) -> float | None:
    if card.hold is None or card.hold.recovered_at is None:
        return None
    return card.hold.recovered_at + hold_down(card, rules)


def worst_first(faults: Sequence[Fault]) -> list[Fault]:
    return sorted(faults, key=lambda f: (f.health is Health.DEGRADED, _WORST_FIRST.index(f.lasts)))


def follow_faults(before: Card, card: Card, rules: HealthRules, now: float) -> Card:
    """Start, extend or lift the card's hold. `before` is the card after the previous scan."""
    if card.unhealthy:
        return _hold(card, now, relapsed=not before.unhealthy and _was_held_lately(before, now))
    if card.hold is None:
        return card
    # A card that drops out again, however briefly, has not been healthy all along.
    recovered_at = None
    if card.silent_since is None:
        recovered_at = now if card.hold.recovered_at is None else min(card.hold.recovered_at, now)
    card = replace(card, hold=replace(card.hold, recovered_at=recovered_at))
    end = lifts_at(card, rules)
    return replace(card, hold=None, lifted_at=now) if end is not None and now >= end else card


def limit(gpus: int, rules: HealthRules) -> int:
    """Return how many of the host's GPUs the site's own rules may fence."""
    if rules.max_fenced is not None:
        return rules.max_fenced
    return max(1, gpus * rules.max_fenced_percent // 100) if rules.max_fenced_percent else 0


def enforce(cards: Sequence[Card], rules: HealthRules) -> tuple[Card, ...]:
    """Enforce holds up to the limit: first those already enforced, then the longest waiting."""
    holds = {card.address: card.hold for card in cards if card.hold}
    limited = [address for address, hold in holds.items() if not hold.certain]
    limited.sort(key=lambda address: (not holds[address].enforced, holds[address].since))
    over = limited[limit(len(cards), rules) :]
    return tuple(
        replace(card, hold=replace(card.hold, enforced=rules.enforce and card.address not in over))
        if card.hold
        else card
        for card in cards
    )


def _was_held_lately(card: Card, now: float) -> bool:
    return bool(card.hold) or (card.lifted_at is not None and now - card.lifted_at < _DAY)


def _hold(card: Card, now: float, relapsed: bool) -> Card:
    faults, earlier = worst_first(card.unhealthy), card.hold
    # An error that is over as soon as it has happened starts the hold-down at once.
    recovered_at = None
    if all(fault.lasts is Lasts.UNTIL_QUIET for fault in faults):
        known = earlier.recovered_at if earlier else None
        recovered_at = max(now if known is None else known, *(fault.at for fault in faults))
    hold = Hold(
        faults[0].message,
        since=earlier.since if earlier else now,
        certain=not all(each.is_site_rule for each in faults) or bool(earlier and earlier.certain),
        enforced=bool(earlier and earlier.enforced),
        recovered_at=recovered_at,
    )
    relapses = card.relapses + 1 if relapsed else card.relapses if earlier else 0
    return replace(card, hold=hold, relapses=relapses)
