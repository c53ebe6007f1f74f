"""The `history` command."""

from collections.abc import Sequence

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_host, add_saved_fleet, not_empty
from node_agent.features.history import listing, vendor_report
from node_agent.features.history.listing import EventStatus, HistoryArguments
from node_agent.features.history.policy.summary import LATEST_EVENTS
from node_agent.model.errors import BadInput, Refused
from node_agent.policy import card_facts
from node_agent.status import RecentEvent, SuspectStatus


def add_commands(commands: CommandLine) -> None:
    command = commands.add("history", "list what has happened to each GPU and slot", history)
    command.add_argument(
        "address", metavar="ADDRESS", nargs="?", type=not_empty, help="only this card and its slot"
    )
    command.add_argument(
        "--report", action="store_true", help="print what its vendor asks for in a return"
    )
    add_host(command)
    add_saved_fleet(command)


def history(call: Invocation) -> int:
    if call.is_about_other_host:
        return _of_remote_host(call)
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
    _print(result.events, result.suspects)
    return 0


def _of_remote_host(call: Invocation) -> int:
    if call.arguments.report:
        raise BadInput("BadArguments", "A report needs the whole history", "Run it on that host.")
    with call.remote_host() as host:
        found = host.status.gpu.history
        if found is None:
            cause = f"The Hypervisor {host.name} has no history"
            raise Refused("NothingPublished", cause, "Run `node-agent history` on that host.")
        events, suspects = found.events, found.suspects
        if call.arguments.address:
            address = card_facts.of_card(host.status, call.arguments.address, host.name).pci_address
            events = [event for event in events if event.pci_address == address]
            suspects = [suspect for suspect in suspects if suspect.pci_address == address]
        if call.wants_table:
            _print(
                events, suspects, f"None of the host's {LATEST_EVENTS} latest events is about it."
            )
            print(f"\n{host.age.sentence(host.name)} Older events stay on that host.")
        else:
            call.show({"events": events, "suspects": suspects, "warnings": []} | host.fields())
    return 0


def _print(
    events: Sequence[EventStatus | RecentEvent],
    suspects: Sequence[SuspectStatus],
    nothing: str = "Nothing is on record. The service and `sync` write the history.",
) -> None:
    for event in events:
        print(f"{event.time}  {event.pci_address}  {event.kind:8}  {event.message}")
        for line in event.lines if isinstance(event, EventStatus) else ():
            print(f"    | {line}")
    if not events:
        print(nothing)
    for suspect in suspects:
        print(f"\n{suspect.pci_address}: {suspect.message}")
