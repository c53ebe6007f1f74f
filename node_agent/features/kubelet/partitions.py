"""Activates the partitions that the kubelet gives to a pod."""

import contextlib
from collections.abc import Mapping, Sequence

from node_agent.features.fabric import housekeeping
from node_agent.features.fabric.controller import FabricController
from node_agent.features.fabric.model import POD, Board, Claim, FabricView, PartitionHolder
from node_agent.features.fabric.model import PartitionState as State
from node_agent.features.fabric.policy import offer
from node_agent.features.fabric.session import Session
from node_agent.features.kubelet.model import Unit
from node_agent.features.kubelet.policy import fabric
from node_agent.model.errors import AgentError, Refused
from node_agent.model.outcome import Report


def claim(
    controller: FabricController, report: Report, board: Board, containers: Sequence[Sequence[Unit]]
) -> None:
    """Activate the partitions of all the containers. A failure undoes the new activations."""
    numbers = [number for units in containers for number in _partitions(board, units)]
    modules = [module for number in numbers for module in board.table[number]]
    if len(modules) != len(set(modules)):
        cause = f"The partitions {', '.join(map(str, numbers))} overlap each other"
        raise Refused("PartitionOverlap", cause, "Ask for fewer.")
    # The kubelet may know before the agent that the previous pod has ended, so try twice.
    for anew in (False, True):
        with controller.manager.session(controller.facts(anew), report) as session:
            session.connect()
            if anew:
                housekeeping.run(session)
            if (refusal := _refusal(session, board, numbers)) is None:
                _activate(session, numbers)
                return
    assert refusal
    raise refusal


def ensure(
    controller: FabricController, report: Report, view: FabricView, units: Sequence[Unit]
) -> None:
    """Activate the partitions of a pod that has these units already, whatever their health."""

    def lacking(claims: Mapping[int, Claim]) -> list[int]:
        numbers = _partitions(view.board, units)
        return [n for n in numbers if n not in claims or claims[n].state is not State.ALLOCATED]

    if lacking(view.claims):
        with controller.manager.session(controller.facts(), report) as session:
            session.connect()
            _activate(session, lacking(session.claims))


def _partitions(board: Board, units: Sequence[Unit]) -> list[int]:
    if numbers := [unit.partition for unit in units if unit.partition is not None]:
        return numbers
    gpus = [unit.cards[0] for unit in units]
    if (number := board.partition_of(gpus)) is None:
        raise offer.not_a_partition(board, gpus)
    return [number]


def _refusal(session: Session, board: Board, numbers: Sequence[int]) -> AgentError | None:
    if session.board != board:
        return Refused("BoardChanged", "The partition table has just changed", "Try again.")
    for number in numbers:
        if obstacle := fabric.obstacle(session.view, session.facts, number):
            cause = f"Partition {number} cannot be given out: {obstacle}"
            return Refused("PartitionNotFree", cause, "Create the pod again.")
    return None


def _activate(session: Session, numbers: Sequence[int]) -> None:
    fresh = []
    try:
        for number in numbers:
            is_fresh = number not in session.claims
            # The request does not name the pod. The kubelet's list will, later.
            session.activate(number, PartitionHolder(POD, "", "", session.facts.usage.kubelet_run))
            if is_fresh:
                fresh.append(number)
    except AgentError:
        for number in fresh:
            with contextlib.suppress(AgentError):
                session.deactivate(number)
        raise
