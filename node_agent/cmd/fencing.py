"""`fence`, `unfence` and `forget`."""

import argparse

from node_agent.agent import fencing
from node_agent.cmd import settings
from node_agent.cmd.publish import report


def fence(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    return _report(
        arguments, fencing.fence(conf, arguments.address, arguments.reason, arguments.dry_run)
    )


def unfence(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    return _report(
        arguments, fencing.unfence(conf, arguments.address, arguments.force, arguments.dry_run)
    )


def forget(arguments: argparse.Namespace) -> int:
    conf = settings.load(arguments)
    return _report(arguments, fencing.forget(conf, arguments.address, arguments.dry_run))


def _report(arguments: argparse.Namespace, outcome: fencing.Outcome) -> int:
    return report(arguments, outcome.result, outcome.document(), summary=outcome.message)
