"""Finds the layouts in a file that has more: a manifest, a ConfigMap or a chart's values."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from node_agent.features.layout.model import Dialect
from node_agent.features.layout.yaml_nodes import Reader

_SECTIONS = {dialect.value for dialect in Dialect}
_NAMES = "|".join(_SECTIONS)
_HAS_SECTION = re.compile(rf"""(?:^|[{{,])[ \t]*["']?(?:{_NAMES})["']?[ \t]*:""", re.MULTILINE)


class Found(NamedTuple):
    """The top of a layout file, and the reader that knows its lines."""

    reader: Reader
    node: yaml.Node


def layout_files(path: str, text: str) -> list[Found]:
    """Return each mapping that is a layout file, also inside a text such as a ConfigMap's.

    If there is none, return what comes closest, so that its mistake is named with its line.
    """
    reader = Reader(path)
    documents = reader.compose(text)
    candidates: list[Found] = []
    values = reader.values
    for node in _candidates(documents):
        if isinstance(node, yaml.ScalarNode):
            # The text of a block starts in the line after its mark.
            inner = Reader(path, node.start_mark.line + (node.style == "|"), values)
            candidates += (Found(inner, top) for top in inner.compose(node.value))
            values = inner.values
        else:
            candidates.append(Found(reader, node))
    whole = [found for found in candidates if _is_whole(found.node)]
    if whole or candidates or "version" in _keys(documents[0]):
        return whole or candidates[:1] or [Found(reader, documents[0])]
    sections = ", ".join(dialect.value for dialect in Dialect)
    raise reader.error(documents[0], f"nothing in it has version and one of {sections}")


def _candidates(documents: list[yaml.Node]) -> Iterator[yaml.Node]:
    seen = set()
    left = documents[::-1]
    while left:
        node = left.pop()
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, yaml.ScalarNode):
            if _HAS_SECTION.search(node.value):
                yield node
        elif isinstance(node, yaml.SequenceNode):
            left += node.value[::-1]
        else:
            if _SECTIONS & _keys(node):
                yield node
            if not _is_whole(node):
                # kubectl keeps an earlier copy of each object in its annotations.
                left += (value for key, value in node.value[::-1] if key.value != "metadata")


def _is_whole(node: yaml.Node) -> bool:
    return "version" in _keys(node) and bool(_SECTIONS & _keys(node))


def _keys(node: yaml.Node) -> set[str]:
    if not isinstance(node, yaml.MappingNode):
        return set()
    return {key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)}
