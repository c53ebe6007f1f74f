"""The `onboard` and `decommission` commands.

Both run in the command's own process: the service is confined, and may lack the right to create
and remove vGPUs.
"""

from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import ChangeArguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.features.lifecycle.decommission import decommission as decommission_route
from node_agent.features.lifecycle.onboard import onboard as onboard_route
from node_agent.model.errors import Unreachable


def add_commands(commands: CommandLine) -> None:
    commands.add("onboard", "check that this host is fit to join", onboard, dry_run=True)
    commands.add("decommission", "release vGPUs, traits and providers", decommission, dry_run=True)


def onboard(call: Invocation) -> int:
    result = onboard_route.run(call.writer(publishes=True), ChangeArguments())
    output.print_warnings(result.warnings)
    if not call.wants_table:
        call.show(result)
    elif result.checks:
        rows = ((c.device, c.name, c.result.upper(), c.message) for c in result.checks)
        output.print_table(("GPU", "CHECK", "RESULT", "MESSAGE"), rows)
        print(f"\n{result.tally}")
    else:
        print("The host has no GPUs, and passes.")
    return Unreachable.exit_status if result.unreachable else int(not result.passed)


def decommission(call: Invocation) -> int:
    result = decommission_route.run(call.writer(publishes=True), ChangeArguments())
    done = None if result.errors or result.dry_run else "The host is decommissioned."
    return call.report(result, done, nothing=None if done else "Nothing to release.")
