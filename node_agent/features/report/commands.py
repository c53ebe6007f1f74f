"""The `report` command."""

import time

from node_agent.agent.changes import Failure
from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_kubeconfig, add_saved_fleet, duration
from node_agent.conf.placement_login import has_client_login
from node_agent.features.report import printing
from node_agent.features.report import report as reporting
from node_agent.model.errors import AgentError, Unreachable

_GENERATED = "Nova's flavors are unknown, so the generated ones are counted, by their GPUs alone."


def add_commands(commands: CommandLine) -> None:
    summary = "say what could boot, what is stranded, who holds what, and what fails"
    command = commands.add("report", summary, report)
    command.set_defaults(has_csv=True)
    command.add_argument(
        "--since",
        metavar="TIME",
        type=duration,
        default="7d",
        help="how far back faults are counted, such as 12h or 4w; 7d by default",
    )
    add_kubeconfig(command)
    add_saved_fleet(command)


def report(call: Invocation) -> int:
    flavors, failure = _novas_flavors(call)
    since = max(0.0, time.time() - call.arguments.since)
    model_traits = dict(call.settings.discovery.model_traits)
    result = reporting.build(call.objects(), since, flavors, model_traits)
    if flavors is None:
        why = f"{failure.cause}." if failure else "Set OS_CLOUD, or source an openrc file."
        result.notes.insert(0, f"{_GENERATED} {why}")
    if call.wants_table:
        printing.print_tables(result)
    elif call.arguments.format == "csv":
        printing.print_csv(result)
        output.print_warnings(result.notes)
    else:
        call.show(result)
    return call.report_errors([Failure.of(failure)] if isinstance(failure, Unreachable) else [])


def _novas_flavors(call: Invocation) -> tuple[reporting.Flavors | None, AgentError | None]:
    """Return the flavors, or why they cannot be read. The other sections need no Nova."""
    if not (call.settings.placement_login or has_client_login()):
        return None, None
    from node_agent.features.fleet import flavors

    try:
        return flavors.every(call.settings), None
    except AgentError as error:
        return None, error
