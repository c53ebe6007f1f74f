"""`run`, `sync` and `withdraw`: the commands that write to the cloud."""

import signal
import sys

from node_agent.agent import sync as operations
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import ChangeArguments
from node_agent.agent.sync import WithdrawArguments
from node_agent.cmd.invocation import Invocation


def add_commands(commands: CommandLine) -> None:
    commands.add("run", "run the service", run, dry_run=True)
    commands.add("sync", "scan and publish once, then exit", sync, dry_run=True)
    leaving = commands.add(
        "withdraw", "remove the agent's traits and status", withdraw, dry_run=True
    )
    leaving.add_argument("--force", action="store_true", help="also make fenced GPUs schedulable")
    leaving.add_argument(
        "--providers",
        action="store_true",
        help="also delete the providers that the agent created, unless they have allocations",
    )


def run(call: Invocation) -> int:
    # These handlers apply until oslo.service installs its own.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from node_agent.serve.memory import reduce_footprint

    reduce_footprint()  # This must come before the large imports.
    configuration = call.configuration(publishes=True)
    from node_agent.serve import daemon

    daemon.run(configuration, call.features, call.arguments.dry_run)
    return 0


def sync(call: Invocation) -> int:
    return call.report(
        call.perform(operations.sync, ChangeArguments()), nothing="Nothing to change."
    )


def withdraw(call: Invocation) -> int:
    arguments = WithdrawArguments(call.arguments.providers, call.arguments.force)
    return call.report(call.perform(operations.withdraw, arguments), nothing="Nothing to withdraw.")
