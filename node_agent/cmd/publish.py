"""`run`, `sync` and `withdraw`: the commands that write to the cloud."""

import argparse
import signal
import sys
from typing import Any

from node_agent.agent import sync as operations
from node_agent.cmd import output, settings


def run(arguments: argparse.Namespace) -> int:
    # Until oslo.service takes the signals over.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from node_agent.serve.memory import economise

    economise()  # Before the large imports.
    conf = settings.load(arguments)
    from node_agent import service

    service.run(conf, settings.sources(arguments), arguments.dry_run)
    return 0


def sync(arguments: argparse.Namespace) -> int:
    result = operations.sync(settings.load(arguments), arguments.dry_run)
    return report(arguments, result, nothing="Nothing to change.")


def withdraw(arguments: argparse.Namespace) -> int:
    result = operations.withdraw(settings.load(arguments), arguments.dry_run, arguments.providers)
    return report(arguments, result, nothing="Nothing to take back.")


def report(
    arguments: argparse.Namespace,
    result: operations.Result,
    fields: dict[str, Any] | None = None,
    *,
    summary: str | None = None,
    nothing: str | None = None,
) -> int:
    if not output.for_people(arguments):
        output.print_document(arguments, (fields or {}) | result.document(arguments.dry_run))
    else:
        lines = [*result.changes, *filter(None, [summary])]
        output.print_changes(lines, arguments.dry_run, None if result.errors else nothing)
    sys.stdout.flush()
    output.print_warnings(result.warnings)
    for error in result.errors:
        print(f"error: {error}", file=sys.stderr)
    return max((error.exit_status for error in result.errors), default=0)
