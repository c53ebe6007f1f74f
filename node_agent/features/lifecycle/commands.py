"""`onboard` and `decommission`."""

import argparse

from node_agent.cmd import output, settings
from node_agent.cmd.publish import report
from node_agent.features.lifecycle import decommission as leaving
from node_agent.features.lifecycle import onboard as joining
from node_agent.model.errors import Unreachable


def onboard(arguments: argparse.Namespace) -> int:
    result = joining.onboard(settings.load(arguments), arguments.dry_run)
    output.print_warnings(result.warnings)
    if not output.for_people(arguments):
        output.print_document(arguments, result.document())
    elif result.checks:
        rows = ((c.device, c.name, c.result.upper(), c.message) for c in result.checks)
        output.print_table(("GPU", "CHECK", "RESULT", "MESSAGE"), rows)
        print(f"\n{result.tally}")
    else:
        print("The host has no GPUs, and passes.")
    return Unreachable.exit_status if result.unreachable else int(not result.passed)


def decommission(arguments: argparse.Namespace) -> int:
    result = leaving.decommission(settings.load(arguments), arguments.dry_run)
    done = None if result.errors or arguments.dry_run else "The host is decommissioned."
    return report(arguments, result, summary=done, nothing=None if done else "Nothing to release.")
