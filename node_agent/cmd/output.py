"""Prints tables, YAML, changes and warnings."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any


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
    lines = [header, *(["-" if cell in (None, "") else str(cell) for cell in row] for row in rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_changes(lines: Sequence[object], dry_run: bool, nothing: str | None) -> None:
    if dry_run and lines:
        print("Dry run: none of this was written.")
    for line in lines or filter(None, [nothing]):
        print(line)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def indented(text: str) -> str:
    """Indent the text. It is wrapped only for a terminal, so that grep finds whole messages."""
    width = shutil.get_terminal_size().columns - 2 if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(text, max(width, 40), break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"  {line}" for line in lines)
