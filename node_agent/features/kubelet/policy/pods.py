"""Which pod holds which GPU, by the ids of the devices that the kubelet has given it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot

_PARTITION = re.compile(r"partition-([0-9]{1,2})")


@dataclass(frozen=True, slots=True)
class Use:
    pod: str
    resource: str
    ids: tuple[str, ...]
    gpus: frozenset[PciAddress]
    whole: bool = True


def partition_device(number: int) -> str:
    return f"partition-{number}"


def uses(snapshot: Snapshot) -> Iterator[Use]:
    """Of any resource, since pods outlive a change of names. Each partition is a use of its own."""
    host = snapshot.host
    if not (host.pods and host.pods.devices):
        return
    cards = {str(gpu.address): gpu.address for gpu in snapshot.gpus}
    parts = {str(vf): gpu.address for gpu in snapshot.gpus for vf in gpu.vfs}
    parts |= {mdev.uuid: gpu.address for gpu in host.gpus for mdev in gpu.mdevs}
    for held in host.pods.devices:
        for gpus, whole in ((cards, True), (parts, False)):
            if ids := tuple(each for each in held.ids if each in gpus):
                yield Use(held.pod, held.resource, ids, frozenset(gpus[i] for i in ids), whole)
        for found in filter(None, map(_PARTITION.fullmatch, held.ids)):
            if host.board and (modules := host.board.table.get(int(found[1]))):
                yield Use(held.pod, held.resource, (found[0],), frozenset(host.board.gpus(modules)))


def are_placed(host: Host) -> bool:
    """False while a pod has a partition whose GPUs are unknown."""
    ids = (each for held in (host.pods.devices if host.pods else ()) for each in held.ids)
    return bool(host.board) or not any(map(_PARTITION.fullmatch, ids))


def holders(snapshot: Snapshot) -> dict[PciAddress, str]:
    return {gpu: use.pod for use in uses(snapshot) for gpu in use.gpus}
