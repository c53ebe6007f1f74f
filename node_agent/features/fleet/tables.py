"""Prints the fleet's counts for people."""

from collections.abc import Sequence

from node_agent.cmd import output
from node_agent.features.fleet.policy import counts
from node_agent.model.plain_json import Json
from node_agent.model.text import counted, listed

_COUNTS = ("GPUS", "FREE", "USED", "FENCED", "OTHER")


def print_counts(document: Json, is_filtered: bool) -> None:
    if document["models"]:
        _print_gpus(document["models"])
        _print_types(document["models"])
        if any(row["zone"] for row in document["zones"]):
            print()
            _print_gpus(document["zones"], "zone")
        print()
        _print_gpus(document["hosts"], "host")
    else:
        print("No GPU matches the filters." if is_filtered else "No host reports a GPU.")
    lines = []
    if unhealthy := document["unhealthyButSchedulable"]:
        hosts = listed((f"{count} on {host}" for host, count in unhealthy.items()), 10)
        lines.append(f"GPUs that are unfit, and still schedulable: {hosts}.")
    for reason in dict.fromkeys(each["reason"] for each in document["layoutDrift"]):
        names = [each["host"] for each in document["layoutDrift"] if each["reason"] == reason]
        lines.append(f"Not in their layout ({reason}): {listed(names, 10)}.")
    if unknown := document["unknownHosts"]:
        lines.append(f"Nothing is known of {counted(len(unknown), 'host')}: {listed(unknown, 10)}.")
    for line in lines:
        print("", output.wrapped(line), sep="\n")


def _print_gpus(rows: Sequence[Json], *first: str) -> None:
    def cells(row: Json) -> tuple[object, ...]:
        shown = [row["gpus"][each] for each in ("total", *counts.MAIN_COUNTS)]
        why = ", ".join(f"{count} {reason}" for reason, count in row["whyNot"].items())
        return (
            *(row[each] for each in first),
            row["model"],
            *shown,
            shown[0] - sum(shown[1:]),
            why,
        )

    output.print_table(
        (*map(str.upper, first), "MODEL", *_COUNTS, "WHY NOT FREE"), map(cells, rows)
    )


def _print_types(models: Sequence[Json]) -> None:
    rows = [
        (row["model"], each["type"], each["label"], *(each[name] for name in counts.TYPE_COUNTS))
        for row in models
        for each in row["vgpuTypes"]
    ]
    if rows:
        print()
        output.print_table(("MODEL", "VGPU TYPE", "NAME", *_COUNTS[1:]), rows)
