"""Typed JSON documents: stored files, the commands' output and the API's bodies."""

from typing import Any, Literal, TypeVar

import msgspec

from node_agent.model.pci import Identifier

T = TypeVar("T")


class Document(msgspec.Struct, rename="camel"):
    """A JSON object whose keys are its fields' names in camelCase."""


class SparseDocument(Document, omit_defaults=True):
    """A document that leaves out each field that has its default, so unknown is never null."""


def parse(value: object, kind: type[T]) -> T:
    """Build a `kind` from parsed JSON. A value that does not fit raises a ValueError."""
    return msgspec.convert(value, kind, dec_hook=_parse)


def fingerprint(document: object) -> bytes:
    """Return a hashable value that is equal for equal documents."""
    return msgspec.json.encode(document)


def convert(value: object, kind: type[T]) -> T:
    """Build a `kind` from parsed JSON, or from an object that has the same fields.

    A value that does not fit raises msgspec.ValidationError, which names the field.
    """
    return msgspec.convert(value, kind, from_attributes=True, str_keys=True, dec_hook=_parse)


def to_json(document: object, order: Literal["sorted"] | None = None) -> Any:
    """Return a document as plain dicts, lists, strings and numbers."""
    return msgspec.to_builtins(document, str_keys=True, enc_hook=str, order=order)


def _parse(kind: type[Identifier], value: object) -> Identifier:
    return value if isinstance(value, kind) else kind.parse(msgspec.convert(value, str))
