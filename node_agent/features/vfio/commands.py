"""The `vfio` command."""

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_force
from node_agent.features.vfio import rebinding
from node_agent.features.vfio.hostdev import hostdev
from node_agent.policy.health import manual


def add_commands(commands: CommandLine) -> None:
    summary = "move a GPU's IOMMU group to VFIO or back, or print its XML"
    command = commands.add("vfio", summary, vfio, dry_run=True)
    command.add_argument("action", choices=("bind", "restore", "hostdev"))
    command.add_argument("address", metavar="ADDRESS", help="the GPU's PCI address")
    add_force(command)


def vfio(call: Invocation) -> int:
    action = call.arguments.action
    address = manual.parse_address(call.arguments.address)
    if action == "hostdev":
        xml, warnings = hostdev(call.agent().snapshot(), address)
        output.print_warnings(warnings)
        if call.wants_table:
            print(xml, end="")
        else:
            call.show({"xml": xml, "changes": [], "warnings": warnings})
        return 0
    # The service is confined, and may lack the rights that this command has.
    agent = call.writer(publishes=False)
    move = rebinding.bind if action == "bind" else rebinding.restore
    result = move(agent, address, call.arguments.force)
    output.print_warnings(result.warnings)
    if call.wants_table:
        nothing = None if result.errors else "Nothing to change."
        output.print_changes(result.changes, result.dry_run, nothing)
    else:
        call.show(result)
    return call.report_errors(result.errors)
