"""The Hypervisor's shapes annotation, which is a JSON document with a list of orders."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from node_agent.documents import SparseDocument, parse, to_json
from node_agent.model.order import Order
from node_agent.model.text import one_line
from node_agent.policy.published import MALFORMED
from node_agent.status import CardChange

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


def changed(
    orders: Iterable[Order],
    changes: Sequence[CardChange],
    present: Collection[str],
    by: str,
    now: float,
) -> list[Order]:
    """Return a host's orders after these changes. `present` has the tags of its cards."""
    replaced = {change.card for change in changes}
    new = [Order(change.card, change.to, by, round(now, 3)) for change in changes if change.to]
    # An order for a card that has left goes with the next one.
    kept = [o for o in orders if o.card not in replaced and (o.card in present or not new)]
    return [*kept, *new]
