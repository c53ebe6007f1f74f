"""Filters and scores nodes by their annotation, for the scheduler extender."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from node_agent.features.kubelet.model import TOPOLOGY_RESOURCE
from node_agent.model.text import counted

ANNOTATION_VERSION = 1
"""The version of the node annotation's format. Fields may be added within a version."""
TOP_SCORE = 10


@dataclass(frozen=True, slots=True)
class Summary:
    """The part of a node's annotation that scoring needs, or the reason that it is unusable."""

    best_scores: tuple[int, ...] = ()
    """The best link score for a set of 1, 2, ... of the free GPUs."""
    single_loss: tuple[int, ...] = ()
    problem: str | None = None


MISSING = Summary(problem=f"the node has no {TOPOLOGY_RESOURCE} annotation")
_GARBLED = Summary(problem=f"the node's {TOPOLOGY_RESOURCE} annotation is garbled")
_OTHER_VERSION = Summary(problem=f"the node's {TOPOLOGY_RESOURCE} annotation is of another version")


def of_node(node: Any) -> Summary:
    text = (node["metadata"].get("annotations") or {}).get(TOPOLOGY_RESOURCE)
    return MISSING if text is None else parse(text)


def parse(text: str) -> Summary:
    try:
        document = json.loads(text)
        if document["version"] != ANNOTATION_VERSION:
            return _OTHER_VERSION
        best, loss = tuple(document["bestScores"]), tuple(document["singleLoss"])
        whole = len(best) == len(document["free"]) and len(loss) == 2
    except (KeyError, TypeError, ValueError, RecursionError):
        return _GARBLED
    return Summary(best, loss) if whole and {*map(type, best + loss)} == {int} else _GARBLED


def gpus_wanted(pod: Any) -> int:
    """Return the pod's effective request: an init container runs beside earlier sidecars only."""
    spec, sidecars, peak = pod.get("spec") or {}, 0, 0
    for container in spec.get("initContainers") or ():
        peak = max(peak, sidecars + _count(container))
        if container.get("restartPolicy") == "Always":
            sidecars += _count(container)
    return max(peak, sidecars + sum(map(_count, spec.get("containers") or ())))


def shortage(summary: Summary, wanted: int) -> str | None:
    free = len(summary.best_scores)
    return f"the node has only {counted(free, 'free GPU')}" if free < wanted else None


def scores(nodes: Mapping[str, Summary], wanted: int) -> dict[str, int]:
    """Score nodes by rank, so only the best get the top score. One without enough GPUs gets 0."""
    costs = {
        name: summary.single_loss if wanted == 1 else (-summary.best_scores[wanted - 1],)
        for name, summary in nodes.items()
        if 0 < wanted <= len(summary.best_scores)
    }
    ranks = {cost: rank for rank, cost in enumerate(sorted(set(costs.values())))}
    last = max(len(ranks) - 1, 1)
    points = {cost: TOP_SCORE - math.ceil((TOP_SCORE - 1) * n / last) for cost, n in ranks.items()}
    return {name: points[costs[name]] if name in costs else 0 for name in nodes}


def _count(container: Any) -> int:
    resources = container.get("resources") or {}
    amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
    text = str(amounts.get(TOPOLOGY_RESOURCE, 0))
    try:
        count = Decimal(text.replace("k", "e3").replace("m", "e-3"))
    except InvalidOperation:
        count = Decimal("NaN")
    if not (count.is_finite() and 0 <= count <= 1 << 20):
        raise ValueError(f"{text[:20]!r} is not a number of GPUs")
    return math.ceil(count)
