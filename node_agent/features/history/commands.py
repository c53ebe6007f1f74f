"""The `history` command."""

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, not_empty
from node_agent.features.history import listing, vendor_report
from node_agent.features.history.listing import HistoryArguments
from node_agent.model.errors import BadInput


def add_commands(commands: CommandLine) -> None:
    command = commands.add("history", "list what has happened to each GPU and slot", history)
    command.add_argument(
        "address", metavar="ADDRESS", nargs="?", type=not_empty, help="only this card and its slot"
    )
    command.add_argument(
        "--report", action="store_true", help="print what its vendor asks for in a return"
    )


def history(call: Invocation) -> int:
    agent, address = call.agent(), call.arguments.address or ""
    if call.arguments.report and not address:
        raise BadInput("BadArguments", "A report is about one card", "Give its address.")
    result = listing.history.run(agent, HistoryArguments(address))
    output.print_warnings(result.warnings)
    if call.arguments.report:
        report = vendor_report.build(agent, address, result)
        (vendor_report.print_report if call.wants_table else call.show)(report)
        return 0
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
