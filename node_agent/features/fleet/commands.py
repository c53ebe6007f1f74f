"""`preflight` and `fleet`."""

import argparse
from typing import Any

from node_agent.cmd import output, settings
from node_agent.features.fleet import preflight as operations
from node_agent.features.fleet.policy import census, report
from node_agent.model.text import counted, listed

_COUNTS = (
    "GPUS",
    *map(str.upper, census.GPU_COUNTS[1:]),
    *(f"VGPUS {n.upper()}" for n in census.SLOT_COUNTS),
)


def preflight(arguments: argparse.Namespace) -> int:
    drain = operations.preflight(settings.load(arguments), arguments.host, arguments.fleet)
    if not output.for_people(arguments):
        output.print_document(arguments, report.document(drain))
        return int(not drain.evictable)
    for move in drain.moves:
        destination = move.destination or "NOWHERE"
        print(f"{move.guest.name} ({move.guest.id}): {move.strategy} to {destination}")
        print(*map(output.indented, move.reasons), "", sep="\n")
    print(report.verdict(drain).message, *drain.notes, sep="\n")
    for reason, count in drain.left_out.items():
        print(f"Left out: {counted(count, 'host')} {reason}.")
    return int(not drain.evictable)


def fleet(arguments: argparse.Namespace) -> int:
    document = operations.fleet(settings.load(arguments), arguments.fleet)
    if not output.for_people(arguments):
        output.print_document(arguments, document)
        return 0
    if document["models"]:
        output.print_table(("MODEL", *_COUNTS), (_cells(row) for row in document["models"]))
        print()
        rows = ((row["host"], *_cells(row), row["unavailable"]) for row in document["hosts"])
        output.print_table(("HOST", "MODEL", *_COUNTS, "UNAVAILABLE"), rows)
    else:
        print("No host reports a GPU.")
    if unknown := document["unknownHosts"]:
        print(f"\nNothing is known of {counted(len(unknown), 'host')}: {listed(unknown, 10)}.")
    return 0


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    return (row["model"], *row["gpus"].values(), *row["vgpuSlots"].values())
