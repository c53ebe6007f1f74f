"""The `history` command."""

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, not_empty
from node_agent.features.history import listing
from node_agent.features.history.listing import HistoryArguments


def add_commands(commands: CommandLine) -> None:
    command = commands.add("history", "list what has happened to each GPU and slot", history)
    command.add_argument(
        "address", metavar="ADDRESS", nargs="?", type=not_empty, help="only this card and its slot"
    )


def history(call: Invocation) -> int:
    result = listing.history.run(call.agent(), HistoryArguments(call.arguments.address or ""))
    output.print_warnings(result.warnings)
    if not call.wants_table:
        call.show(result)
        return 0
    for each in result.events:
        print(f"{each.time}  {each.pci_address}  {each.kind:8}  {each.message}")
        for line in each.lines:
            print(f"    | {line}")
    if not result.events:
        print("Nothing is on record. The service and `sync` write the history.")
    for suspect in result.suspects:
        print(f"\n{suspect.pci_address}: {suspect.message}")
    return 0
