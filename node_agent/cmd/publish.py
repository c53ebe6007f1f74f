"""`run`, `sync` and `withdraw`: the commands that write to the cloud."""

import argparse
import dataclasses
import signal
import sys

from node_agent.cmd import output, settings
from node_agent.operations import sync as operations


def run(arguments: argparse.Namespace) -> int:
    # Until oslo.service takes the signals over.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    conf = settings.load(arguments)
    from node_agent import service

    service.run(conf, settings.sources(arguments), arguments.dry_run)
    return 0


def sync(arguments: argparse.Namespace) -> int:
    result = operations.sync(settings.load(arguments), arguments.dry_run)
    return _report(arguments, result, "Nothing to change.")


def withdraw(arguments: argparse.Namespace) -> int:
    result = operations.withdraw(settings.load(arguments), arguments.dry_run, arguments.providers)
    return _report(arguments, result, "Nothing to take back.")


def _report(arguments: argparse.Namespace, result: operations.Result, nothing: str) -> int:
    if not output.for_people(arguments):
        document = {
            "changes": [dataclasses.asdict(change) for change in result.changes],
            "dryRun": arguments.dry_run,
            "warnings": result.warnings,
            "errors": [{"reason": error.reason, "message": str(error)} for error in result.errors],
        }
        output.print_document(arguments, document)
    elif result.changes:
        if arguments.dry_run:
            print("Dry run: none of this was written.")
        print(*result.changes, sep="\n")
    elif not result.errors:
        print(nothing)
    sys.stdout.flush()
    output.print_warnings(result.warnings)
    for error in result.errors:
        print(f"error: {error}", file=sys.stderr)
    return max((error.exit_status for error in result.errors), default=0)
