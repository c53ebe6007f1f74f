"""JSON objects as plain dicts, for documents whose fields are left open."""

from typing import Any

Json = dict[str, Any]


def known(**fields: Any) -> Json:
    """Return an object without the fields that are None: unknown is never written as null."""
    return {name: value for name, value in fields.items() if value is not None}
