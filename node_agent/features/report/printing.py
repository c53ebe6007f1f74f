"""Prints the report as tables for people, and as one table for a spreadsheet."""

import csv
import sys
from collections import Counter
from collections.abc import Sequence

from node_agent.cmd import output
from node_agent.documents import to_json
from node_agent.features.report.documents import Report
from node_agent.model.text import counted

_SECTIONS = ("flavors", "stranded", "projects", "models", "repeats")
_COLUMNS = (
    *("section", "name", "free", "hosts", "host", "pciAddress", "model", "serial", "reason"),
    *("id", "type", "running", "stopped", "cards", "faults", "suspect", "message"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")
_MOST_ROWS = 30


def print_tables(report: Report) -> None:
    _print_section(
        "How many more of each flavor could boot, if no other did",
        ("FLAVOR", "FREE", "HOSTS"),
        [(row.name, row.free, row.hosts) for row in report.flavors],
    )
    reasons = Counter(row.reason for row in report.stranded).most_common()
    summary = ", ".join(f"{count} {reason}" for reason, count in reasons)
    _print_section(
        f"Stranded cards ({summary})" if summary else "Stranded cards",
        ("HOST", "GPU", "MODEL", "WHY"),
        [(row.host, row.pci_address, row.model, row.message) for row in report.stranded],
    )
    projects = sorted(report.projects, key=lambda row: -row.running - row.stopped)
    _print_section(
        "GPUs by project",
        ("PROJECT", "TYPE", "RUNNING", "SHUT OFF"),
        [(row.id or "unknown", row.type, row.running, row.stopped) for row in projects],
    )
    _print_section(
        f"Cards that have had a fault since {report.since}",
        ("MODEL", "CARDS", "WITH FAULTS"),
        [(row.model, row.cards, row.faults) for row in report.models],
    )
    _print_section(
        "Slots and cards that keep failing",
        ("HOST", "GPU", "MODEL", "SERIAL", "FAULTS", "VERDICT"),
        [(r.host, r.pci_address, r.model, r.serial, r.faults, r.message) for r in report.repeats],
    )
    for note in report.notes:
        print(output.wrapped(note))


def print_csv(report: Report) -> None:
    """Print every row of every section. The first column names its section."""
    writer = csv.DictWriter(sys.stdout, _COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    document = to_json(report)
    for section in _SECTIONS:
        for row in document[section]:
            writer.writerow({"section": section} | {key: _as_text(v) for key, v in row.items()})


def _as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def _print_section(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"{title}:" if rows else f"{title}: none.")
    if rows:
        output.print_table(header, rows[:_MOST_ROWS])
    if rest := rows[_MOST_ROWS:]:
        print(f"... and {counted(len(rest), 'more row')}, which --format csv and json list.")
    print()
