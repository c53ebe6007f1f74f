"""Puts holders into words, and turns obstacles into an error. policy/usage.py decides on them."""

from collections.abc import Iterable, Sequence

from node_agent.model.errors import AgentError, joined
from node_agent.model.reasons import Reason
from node_agent.model.text import listed
from node_agent.model.usage import Holder, HolderKind, Holding, Obstacle

_REASONS = {
    HolderKind.GUEST: Reason.GUESTS_HOLD_GPUS,
    HolderKind.POD: Reason.PODS_HOLD_GPUS,
    HolderKind.ALLOCATION: Reason.GPUS_ALLOCATED,
    HolderKind.PROCESS: Reason.GPUS_OPEN,
}
_REMEDIES = {
    HolderKind.GUEST: "Move or delete the guest first.",
    HolderKind.POD: "Delete the pod first.",
    HolderKind.ALLOCATION: "Wait for the build or migration, or run `nova-manage placement audit`.",
    HolderKind.PROCESS: "Stop it first. `fuser -v /dev/vfio/* /dev/nvidia* /dev/dri/*` lists them.",
}


def taken(holding: Holding) -> Obstacle:
    """Return the obstacle for someone who wants a device that another has."""
    holder = holding.holder
    if holding.is_unplaced:
        return _of_kind(holder.kind, _is_held_by(holding))
    comma = "," if _is_shut_off(holder) else ""
    resource = f" as {holding.resource}" if holding.resource else ""
    device = holding.card or holding.function
    return _of_kind(holder.kind, f"{_describe(holder)}{comma} has {device}{resource}")


def held(holdings: Iterable[Holding]) -> list[Obstacle]:
    """Return one obstacle for each kind of holder."""
    causes: dict[HolderKind, list[str]] = {}
    for holding in holdings:
        causes.setdefault(holding.holder.kind, []).append(_is_held_by(holding))
    return [_of_kind(kind, listed(dict.fromkeys(texts), 8, "; ")) for kind, texts in causes.items()]


def refusal(obstacles: Sequence[Obstacle]) -> AgentError:
    return joined([obstacle.error() for obstacle in obstacles])


def _of_kind(kind: HolderKind, cause: str) -> Obstacle:
    return Obstacle(_REASONS[kind], cause, _REMEDIES[kind], held_by=kind)


def _is_held_by(holding: Holding) -> str:
    holder = holding.holder
    device = holding.card or holding.function
    if holder.kind is HolderKind.ALLOCATION:
        return f"{device} is allocated to {holder.name}"
    subject = device or f"the mdev {holding.mdev}, whose card is unknown,"
    return f"{subject} is held by {_describe(holder, with_id=True)}"


def _describe(holder: Holder, with_id: bool = False) -> str:
    if holder.kind is HolderKind.PROCESS and not holder.id:
        return "a process on the host"
    if holder.kind is HolderKind.PROCESS:
        return f"the process {holder.name} (pid {holder.id})"
    if holder.kind is HolderKind.ALLOCATION:
        return f"the allocation of {holder.name}"
    identity = f" ({holder.id})" if with_id and holder.id != holder.name else ""
    state = ", shut off" if _is_shut_off(holder) else ""
    return f"the {holder.kind} {holder.name}{identity}{state}"


def _is_shut_off(holder: Holder) -> bool:
    return holder.kind is HolderKind.GUEST and not holder.running
