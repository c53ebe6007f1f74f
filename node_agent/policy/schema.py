"""Fits a value to a CRD's schema, since one undeclared field fails a whole apply."""

from collections.abc import Mapping
from typing import Any


def fit(value: Any, schema: Mapping[str, Any] | None, path: str, dropped: set[str]) -> Any:
    """Return the value without the fields that the schema lacks. Add their paths to `dropped`."""
    if not schema:
        return value
    if isinstance(value, list):
        return [fit(item, schema.get("items"), f"{path}[]", dropped) for item in value]
    if not isinstance(value, dict):
        return value
    declared = schema.get("properties", {})
    others = schema.get("additionalProperties")
    fitted = {}
    for name, item in value.items():
        if name in declared:
            fitted[name] = fit(item, declared[name], f"{path}.{name}", dropped)
        elif others or schema.get("x-kubernetes-preserve-unknown-fields"):
            fitted[name] = item
        else:
            dropped.add(f"{path}.{name}")
    return fitted
