"""Prints tables, YAML, changes and warnings."""

import itertools
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, Self

WIDTH = 120
_LABEL_WIDTH = 12

_RED, _GREEN, _YELLOW = 31, 32, 33
_COLOURS = {
    **dict.fromkeys(("Unhealthy", "ERROR", "FAIL", "failed", "still schedulable"), _RED),
    **dict.fromkeys(("Degraded", "WARNING", "fenced", "drifted", "waiting"), _YELLOW),
    **dict.fromkeys(("Healthy", "PASS", "applied"), _GREEN),
}
_STATES = re.compile(rf"\b({'|'.join(_COLOURS)})\b")


def print_yaml(documents: Iterable[Any]) -> None:
    import yaml

    class _Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def represent_text(dumper: _Dumper, text: str) -> yaml.Node:
        # Other parsers would read an id such as 1e30, or a PCI address, as a number.
        style = '"' if text[:1].isdigit() else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    _Dumper.add_representer(str, represent_text)
    yaml.dump_all(documents, sys.stdout, _Dumper, sort_keys=False, width=100)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. If it is too wide, the cells of its widest columns go on in the next lines."""
    lines = [header, *(["-" if cell in (None, "") else str(cell) for cell in row] for row in rows)]
    columns = list(zip(*lines, strict=True))
    widths = [max(map(len, column)) for column in columns]
    excess = sum(widths) + 2 * (len(widths) - 1) - WIDTH
    if excess > 0:
        # Addresses, ids and names are never broken, so that they can be copied.
        least = [
            max(len(word) for cell in column for word in cell.split(" ")) for column in columns
        ]
        for _ in range(min(excess, sum(widths) - sum(least))):
            widths[
                max(range(len(widths)), key=lambda at: (widths[at] > least[at], widths[at]))
            ] -= 1
    for line in lines:
        cells = [[c] if len(c) <= w else _wrap(c, w) for c, w in zip(line, widths, strict=True)]
        for parts in itertools.zip_longest(*cells, fillvalue=""):
            print(coloured("  ".join(map(str.ljust, parts, widths)).rstrip()))


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Print each label and its value, which goes on in the next lines if it is long."""
    width = min(shutil.get_terminal_size().columns, WIDTH) if sys.stdout.isatty() else WIDTH
    for label, value in fields:
        lines = _wrap(str(value), max(width - _LABEL_WIDTH, 40)) or [""]
        for first, line in itertools.zip_longest([label], lines, fillvalue=""):
            print(coloured(f"{first:<{_LABEL_WIDTH}}{line}".rstrip()))


def print_changes(lines: Sequence[object], dry_run: bool, nothing: str | None) -> None:
    if dry_run and lines:
        print("Dry run: none of this was written.")
    for line in lines or filter(None, [nothing]):
        print(line)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def coloured(text: str) -> str:
    """Colour the words that say how things stand, but only for a terminal."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return _STATES.sub(lambda found: f"\033[{_COLOURS[found[0]]}m{found[0]}\033[0m", text)


def wrapped(text: str, indent: str = "") -> str:
    """Wrap the text only for a terminal, so that grep finds whole messages."""
    width = min(shutil.get_terminal_size().columns, WIDTH) if sys.stdout.isatty() else sys.maxsize
    return "\n".join(indent + line for line in _wrap(text, max(width - len(indent), 40)))


def indented(text: str) -> str:
    return wrapped(text, "  ")


class Progress:
    """One line on a terminal that says how far long work has come. It is erased at the end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.say("")

    def say(self, text: object) -> None:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            line = str(text)[: shutil.get_terminal_size().columns - 1]
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
