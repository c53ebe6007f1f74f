"""Reads nova-compute's configuration as it would be if one file had other content."""

import os
from collections.abc import Sequence

from node_agent.host.nova.source import NovaSource
from node_agent.model.nova import NovaReading

Contents = Sequence[tuple[str, bytes]]


def is_read(sources: Sequence[str], path: str) -> bool:
    """Whether Nova reads this file once it exists. `sources` are Nova's files and folders."""
    known = {os.path.realpath(source) for source in sources}
    is_in_folder = os.path.realpath(os.path.dirname(path)) in known and path.endswith(".conf")
    return is_in_folder or os.path.realpath(path) in known


def without(contents: Contents, path: str) -> NovaReading:
    """Return what the other files say."""
    return NovaSource().parse([entry for entry in contents if not _is_same(entry[0], path)])


def with_text(contents: Contents, path: str, text: str) -> NovaReading:
    """Return what all the files would say. A new one is taken to come last."""
    planned = [(name, text.encode() if _is_same(name, path) else raw) for name, raw in contents]
    if not any(_is_same(name, path) for name, _ in contents):
        planned.append((path, text.encode()))
    return NovaSource().parse(planned)


def _is_same(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
