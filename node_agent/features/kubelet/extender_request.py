"""Parses kube-scheduler's request to the extender, and builds only the little that is needed."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Raw

from node_agent.features.kubelet.model import TOPOLOGY_RESOURCE
from node_agent.features.kubelet.policy import scoring
from node_agent.features.kubelet.policy.scoring import Summary

MAX_BYTES = 64 << 20
"""Without nodeCacheCapable, the scheduler sends every candidate's whole Node."""
MAX_PART_BYTES = 2 << 20
"""The limit on the pod, and on the list of names."""
MOST_NODES = 20_000

_ANNOTATION_BYTES = 64 << 10
_NULL = Raw(b"null")
_Name = Annotated[str, msgspec.Meta(max_length=253)]


class TooLargeError(ValueError):
    """A part of a request is past its limit."""


@dataclass(frozen=True, slots=True)
class Request:
    """How many GPUs a pod wants, and its candidate nodes."""

    wanted: int
    names: list[str]
    summaries: dict[str, Summary] | None = None
    """What the nodes' annotations say, if whole Nodes were sent."""
    documents: dict[str, Raw] | None = None
    """Each whole Node as it was sent. These are views of the body, and not copies."""


class _Body(msgspec.Struct):
    """Go's structs have no JSON tags, so the keys are capitalised. Older ones had lower case."""

    Pod: Raw = _NULL
    Nodes: Raw = _NULL
    NodeNames: Raw = _NULL
    pod: Raw = _NULL
    nodes: Raw = _NULL
    nodenames: Raw = _NULL
    node_names: Raw = msgspec.field(default=_NULL, name="nodeNames")


class _Annotations(msgspec.Struct):
    topology: Raw = msgspec.field(default=_NULL, name=TOPOLOGY_RESOURCE)


class _Metadata(msgspec.Struct):
    name: _Name
    annotations: _Annotations | None = None


class _Node(msgspec.Struct):
    metadata: _Metadata


class _Nodes(msgspec.Struct):
    items: list[_Node] | None = None


class _RawNodes(msgspec.Struct):
    items: list[Raw] | None = None


def parse(raw: bytearray) -> Request:
    # The nodes are counted before any is built. The pod and the list have this key too.
    if raw.count(b'"metadata"') > MOST_NODES + 2:
        raise _too_many_nodes()
    body = msgspec.json.decode(raw, type=_Body)
    wanted = scoring.gpus_wanted(_part("Pod", _given(body.Pod, body.pod), dict[str, Any]))
    if (whole := _given(body.Nodes, body.nodes)) is _NULL:
        listed = _given(body.NodeNames, body.nodenames, body.node_names)
        if len(names := _part("NodeNames", listed, list[_Name])) > MOST_NODES:
            raise _too_many_nodes()
        return Request(wanted, names)
    nodes = [each.metadata for each in msgspec.json.decode(whole, type=_Nodes).items or ()]
    if len(nodes) > MOST_NODES:
        raise _too_many_nodes()
    documents = msgspec.json.decode(whole, type=_RawNodes).items or ()
    return Request(
        wanted,
        [each.name for each in nodes],
        {each.name: _summary(each.annotations) for each in nodes},
        {each.name: document for each, document in zip(nodes, documents, strict=True)},
    )


def _given(*spellings: Raw) -> Raw:
    return next((each for each in spellings if each != _NULL), _NULL)


def _part(name: str, raw: Raw, kind: Any) -> Any:
    if len(raw) > MAX_PART_BYTES:
        raise TooLargeError(f"{name} may have {MAX_PART_BYTES >> 20} MiB.")
    return msgspec.json.decode(raw, type=kind)


def _summary(annotations: _Annotations | None) -> Summary:
    if annotations is None or annotations.topology == _NULL:
        return scoring.MISSING
    fits = len(annotations.topology) <= _ANNOTATION_BYTES
    return scoring.parse(msgspec.json.decode(annotations.topology) if fits else "")


def _too_many_nodes() -> TooLargeError:
    return TooLargeError(f"A request may have {MOST_NODES:,} nodes.")
