"""The `preflight` and `fleet` commands."""

from typing import Any

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, not_empty
from node_agent.features.fleet import preflight as operations
from node_agent.features.fleet.policy import counts, report
from node_agent.model.text import counted, listed

_COUNTS = (
    "GPUS",
    *map(str.upper, counts.GPU_COUNTS[1:]),
    *(f"VGPUS {n.upper()}" for n in counts.SLOT_COUNTS),
)


def add_commands(commands: CommandLine) -> None:
    planning = commands.add("preflight", "plan a host's eviction", preflight)
    planning.add_argument("--host", metavar="NAME", type=not_empty, help="by default, this host")
    counting = commands.add("fleet", "count the GPUs that are free, used and fenced", fleet)
    for command in (planning, counting):
        command.add_argument(
            "--fleet",
            metavar="FILE",
            type=not_empty,
            help="the output of `kubectl get hypervisors -o json`, to read instead of the cluster",
        )


def preflight(call: Invocation) -> int:
    drain = operations.plan_drain(
        call.settings, lambda: call.agent().snapshot(), call.arguments.host, call.arguments.fleet
    )
    if not call.wants_table:
        call.show(operations.document(drain))
        return int(not drain.evictable)
    for move in drain.moves:
        destination = move.destination or "NOWHERE"
        print(f"{move.name} ({move.id}): {move.strategy} to {destination}")
        print(*map(output.indented, move.reasons), "", sep="\n")
    print(report.verdict(drain).message, *drain.notes, sep="\n")
    for reason, count in drain.left_out.items():
        print(f"Left out: {counted(count, 'host')} {reason}.")
    return int(not drain.evictable)


def fleet(call: Invocation) -> int:
    document = operations.fleet(call.settings, call.arguments.fleet)
    if not call.wants_table:
        call.show(document)
        return 0
    if document["models"]:
        output.print_table(("MODEL", *_COUNTS), (_cells(row) for row in document["models"]))
        print()
        rows = ((row["host"], *_cells(row), row["unavailable"]) for row in document["hosts"])
        output.print_table(("HOST", "MODEL", *_COUNTS, "UNAVAILABLE"), rows)
    else:
        print("No host reports a GPU.")
    if unhealthy := document["unhealthyButSchedulable"]:
        hosts = listed((f"{count} on {host}" for host, count in unhealthy.items()), 10)
        print(f"\nGPUs that are unfit, and still schedulable: {hosts}.")
    for reason in dict.fromkeys(each["reason"] for each in document["layoutDrift"]):
        names = [each["host"] for each in document["layoutDrift"] if each["reason"] == reason]
        print(f"\nNot in their layout ({reason}): {listed(names, 10)}.")
    if unknown := document["unknownHosts"]:
        print(f"\nNothing is known of {counted(len(unknown), 'host')}: {listed(unknown, 10)}.")
    return 0


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    return (row["model"], *row["gpus"].values(), *row["vgpuSlots"].values())
