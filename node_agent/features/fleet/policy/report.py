"""Turns a drain's plan into conditions."""

from collections.abc import Iterable

from node_agent.features.fleet.model import Drain, InstanceMove
from node_agent.model.outcome import Verdict
from node_agent.model.text import counted, listed

_STOP_THEM = "The operator would retry a live migration for ever, so stop each such guest."


def verdict(drain: Drain) -> Verdict:
    """Say whether the host can be drained. It names no destination: any build can change those."""
    if not drain.moves:
        return Verdict(
            True,
            "NoGuests",
            f"{listed(drain.hosts)} {'have' if drain.hosts[1:] else 'has'} no guests.",
        )
    stranded = sum(move.destination is None for move in drain.moves)
    if drain.undecided:
        message = f"Undecided: the solver reached its limit with {counted(stranded, 'guest')} left."
        return Verdict(None, "Undecided", message)
    if stranded:
        summary = f"{stranded} of {counted(len(drain.moves), 'guest')} would have nowhere to go."
        message = " ".join((summary, *(each.message for each in drain.shortfalls)))
        return Verdict(False, "NoDestination", message)
    stops = len(_stopping(drain.moves))
    message = f"There is a place for {counted(len(drain.moves), 'guest')}"
    if stops:
        names = listed((move.id for move in _stopping(drain.moves)), 20)
        cold = f"Only a cold migration can move {names}. {_STOP_THEM}"
        return Verdict(
            True, "StopStartRequired", f"{message}, with a stop and start for {stops}. {cold}"
        )
    return Verdict(True, "Evictable", f"{message}, and none has to be stopped.")


def stop_and_start(drain: Drain) -> Verdict:
    """Say which guests need a stop and start. The operator would retry them live for ever."""
    moves = _stopping(drain.moves)
    if not moves:
        return Verdict(False, "NoneNeeded", "No running guest needs a stop and start.")
    ids = ", ".join(move.id for move in moves)
    reasons = " ".join(f"{move.name}: {move.reasons[1]}" for move in moves[:20])
    return Verdict(
        True, "StopStartRequired", f"These guests must be stopped: {ids}. {_STOP_THEM} {reasons}"
    )


def _stopping(moves: Iterable[InstanceMove]) -> list[InstanceMove]:
    return [move for move in moves if move.strategy == "cold" and move.running]
