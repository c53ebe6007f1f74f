"""Parses a label selector as kubectl takes it."""

import re

from node_agent.model.errors import BadInput
from node_agent.model.plain_json import Json
from node_agent.model.text import one_line

_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_NAME}"
_TERM = re.compile(
    rf"\s*(?:(?P<absent>!)\s*(?P<lacking>{_KEY})|(?P<key>{_KEY})"
    rf"(?:\s*(?P<sign>==|!=|=)\s*(?P<value>{_NAME})?"
    rf"|\s+(?P<set>in|notin)\s*\((?P<values>\s*{_NAME}\s*(?:,\s*{_NAME}\s*)*)\))?)\s*(?:,(?!\s*\Z)|\Z)"
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn"}


def parse(text: str) -> Json:
    """Return the selector as the Kubernetes API has it."""
    labels: dict[str, str] = {}
    expressions: list[Json] = []
    position = 0
    while position < len(text) or not position:
        if not (term := _TERM.match(text, position)):
            cause = f"The selector cannot be read from {one_line(text[position:], 60)!r} on"
            raise BadInput("BadSelector", cause, "Write it as for kubectl, such as pool=gpu.")
        position, key, operator = term.end(), term["key"], term["sign"] or term["set"]
        if term["absent"]:
            expressions.append({"key": term["lacking"], "operator": "DoesNotExist"})
        elif operator is None:
            expressions.append({"key": key, "operator": "Exists"})
        elif operator in ("=", "==") and key not in labels:
            labels[key] = term["value"] or ""
        else:
            values = [each.strip() for each in (term["values"] or term["value"] or "").split(",")]
            expressions.append({"key": key, "operator": _OPERATORS[operator], "values": values})
    parts: Json = {"matchLabels": labels, "matchExpressions": expressions}
    return {name: part for name, part in parts.items() if part}
