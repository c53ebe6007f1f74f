"""The topology plugin's units, and the annotations that describe them to the cluster."""

import functools
import json
from collections.abc import Iterator

from node_agent.features.kubelet.model import TOPOLOGY, TOPOLOGY_RESOURCE, PodReading, Unit
from node_agent.features.kubelet.policy.scoring import ANNOTATION_VERSION
from node_agent.features.kubelet.policy.units import UnitChecker
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import Unit as UsageUnit
from node_agent.policy.topology import links, picker


def units(checker: UnitChecker) -> Iterator[tuple[str, Unit]]:
    """Yield (resource name, unit) pairs."""
    for gpu in checker.gpus_of(TOPOLOGY):
        name, cards = str(gpu.address), (gpu.address,)
        obstacle = checker.obstacle(TOPOLOGY, TOPOLOGY_RESOURCE, name, UsageUnit(cards))
        unbound = None if gpu.driver == "nvidia" else f"{name} is not on NVIDIA's driver"
        problem = obstacle.cause if obstacle else unbound
        yield TOPOLOGY_RESOURCE, Unit(name, cards, checker.numa_nodes(cards), problem)


def node_annotation(snapshot: Snapshot) -> str:
    checker, topology = UnitChecker(snapshot), links.of(snapshot.host)
    found = [unit for _, unit in units(checker)]
    places = [topology.gpus.index(unit.cards[0]) for unit in found]
    free = tuple(
        index
        for index, unit in enumerate(found)
        if not (unit.problem or checker.is_held(TOPOLOGY_RESOURCE, unit.id))
    )
    rows = [[topology.links[a][b] for b in places] for a in places]
    best, loss = summarise(tuple(tuple(link.score for link in row) for row in rows), free)
    document = {
        "version": ANNOTATION_VERSION,
        "gpus": [unit.id for unit in found],
        "links": [" ".join(link.label for link in row) for row in rows],
        "free": [found[index].id for index in free],
        "bestScores": best,
        "singleLoss": loss,
    }
    return json.dumps(document, separators=(",", ":"))


@functools.lru_cache(maxsize=4)
def summarise(
    scores: tuple[tuple[int, ...], ...], free: tuple[int, ...]
) -> tuple[list[int], list[int]]:
    """Return the best score for 1, 2, ... GPUs, and the links lost by giving out one GPU.

    The node works these out, since it changes far less often than pods are scheduled.
    """
    picks = [picker.pick(scores, free, count) for count in range(1, len(free) + 1)]
    lost = [scores[picks[0].gpus[0]][other] for other in free] if picks else []
    return [each.score for each in picks], [max(lost, default=0), sum(lost)]


def pod_annotations(reading: PodReading) -> dict[tuple[str, str], str]:
    """Return each pod's annotation, by its namespace and name."""
    held: dict[tuple[str, str], set[str]] = {}
    for each in reading.devices:
        if each.resource == TOPOLOGY_RESOURCE and each.namespace:
            held.setdefault((each.namespace, each.name), set()).update(each.ids)
    return {pod: ",".join(sorted(ids)) for pod, ids in held.items()}
