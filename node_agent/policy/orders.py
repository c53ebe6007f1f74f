"""The Hypervisor's shapes annotation, which is a JSON document with a list of orders."""

import json
from collections.abc import Iterable
from dataclasses import replace

from node_agent.documents import SparseDocument, parse, to_json
from node_agent.model.order import Order
from node_agent.model.text import one_line
from node_agent.policy.published import MALFORMED

_VERSION = 1
_LAST_TIME = 2.0**35


class _Annotation(SparseDocument):
    version: int
    orders: list[Order]


def read(text: str | None) -> tuple[Order, ...] | None:
    """Return the orders, or None if the annotation is malformed or of a newer version."""
    if not text:
        return ()
    try:
        document = parse(json.loads(text), _Annotation)
    except (*MALFORMED, RecursionError):
        return None
    if document.version != _VERSION or not all(0 <= o.time < _LAST_TIME for o in document.orders):
        return None
    return tuple(
        replace(order, type=one_line(order.type, 80), by=one_line(order.by, 200))
        for order in document.orders
    )


def write(orders: Iterable[Order]) -> str | None:
    ordered = sorted(orders, key=lambda order: order.card)
    return json.dumps(to_json(_Annotation(_VERSION, ordered))) if ordered else None
