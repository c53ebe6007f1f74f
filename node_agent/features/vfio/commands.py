"""`vfio`."""

import argparse

from node_agent.cmd import output, settings
from node_agent.features.vfio import binding as operations


def vfio(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    if arguments.action == "hostdev":
        xml, warnings = operations.hostdev(conf, arguments.address)
        output.print_warnings(warnings)
        if output.for_people(arguments):
            print(xml, end="")
        else:
            output.print_document(arguments, {"xml": xml, "changes": [], "warnings": warnings})
        return 0
    act = operations.bind if arguments.action == "bind" else operations.restore
    result = act(conf, arguments.address, arguments.dry_run)
    output.print_warnings(result.warnings)
    if output.for_people(arguments):
        output.print_changes(result.changes, arguments.dry_run, "Nothing to change.")
    else:
        changes = [{"device": str(c.device), "from": c.old, "to": c.new} for c in result.changes]
        document = {"changes": changes, "dryRun": arguments.dry_run, "warnings": result.warnings}
        output.print_document(arguments, document)
    return 0
