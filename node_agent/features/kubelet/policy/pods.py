"""Which pod holds which GPU, by the ids of the devices that the kubelet has given it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from node_agent.features.fabric.model import Board
from node_agent.features.kubelet.model import PodDevices, PodReading
from node_agent.model.errors import Unreachable
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import (
    Contribution,
    Holder,
    HolderKind,
    Holding,
    Obstacle,
    Topic,
    Unknown,
)

_PARTITION = re.compile(r"partition-([0-9]{1,2})")
_REASON = Topic.PODS.value


def partition_device(number: int) -> str:
    return f"partition-{number}"


def contribution(snapshot: Snapshot) -> Contribution:
    """Return the pods' holdings, of any resource, since pods outlive a change of names."""
    reading, board = snapshot.host.reading(PodReading), snapshot.host.reading(Board)
    if reading is None:
        return Contribution()
    unknown = None
    ids = (each for held in reading.devices for each in held.ids)
    if reading.problem:
        obstacle = Obstacle(_REASON, f"The pods are unknown. {reading.problem}", kind=Unreachable)
        unknown = Unknown(Topic.PODS, obstacle, has_last_value=reading.kubelet is not None)
    elif board is None and any(map(_PARTITION.fullmatch, ids)):
        cause = "A pod has an NVSwitch partition whose GPUs are unknown"
        unknown = Unknown(Topic.PODS, Obstacle(_REASON, cause, "Run `node-agent fabric list`."))
    holdings = (each for held in reading.devices for each in _holdings(snapshot, board, held))
    warnings = (unknown.obstacle.cause,) if unknown and reading.problem else ()
    return Contribution(tuple(holdings), unknown, warnings=warnings, kubelet_run=reading.kubelet)


def _holdings(snapshot: Snapshot, board: Board | None, held: PodDevices) -> Iterator[Holding]:
    holder = Holder(HolderKind.POD, held.pod, held.pod)
    functions = {str(each): (gpu.address, each) for gpu in snapshot.gpus for each in gpu.functions}
    mdevs = {mdev.uuid: (gpu.address, mdev) for gpu in snapshot.host.gpus for mdev in gpu.mdevs}
    for device in held.ids:
        request = f"{held.container} {held.resource}"
        base = Holding(holder, None, resource=held.resource, device=device, request=request)
        if device in functions:
            card, function = functions[device]
            yield replace(base, card=card, whole=function == card, function=function)
        elif device in mdevs:
            card, mdev = mdevs[device]
            yield replace(
                base, card=card, whole=False, function=mdev.parent, mdev=device, mdev_type=mdev.type
            )
        elif board and (found := _PARTITION.fullmatch(device)):
            for card in board.gpus(board.table.get(int(found[1]), ())):
                yield replace(base, card=card, request=f"{request} {device}")
