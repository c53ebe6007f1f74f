"""The `fence`, `unfence` and `forget` commands."""

import argparse
from collections.abc import Callable

from node_agent.agent import fencing
from node_agent.agent.feature import CommandLine
from node_agent.agent.fencing import FenceArguments, GpuArguments, UnfenceArguments
from node_agent.cmd.invocation import Invocation
from node_agent.policy.health import manual


def add_commands(commands: CommandLine) -> None:
    def add(run: Callable[[Invocation], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add(run.__name__, summary, run, dry_run=True)
        command.add_argument("address", metavar="ADDRESS", help="the GPU's PCI address")
        return command

    add(fence, "take a GPU out of scheduling").add_argument(
        "--reason", metavar="TEXT", required=True, help="why; it is shown with the fence"
    )
    lifting = add(unfence, "lift the fence that `fence` made")
    lifting.add_argument(
        "--clear-faults",
        action="store_true",
        help="also clear the GPU's faults, or those of the NVSwitch at that address",
    )
    lifting.add_argument(
        "--force",
        action="store_true",
        help="also release others' reservations, a card that a change has left fenced, and "
        "one-time-use devices that await cleaning",
    )
    add(forget, "stop listing a GPU that was removed")


def fence(call: Invocation) -> int:
    reason = manual.parse_reason(call.arguments.reason)
    result = call.perform(fencing.fence, FenceArguments(_address(call), reason))
    return call.report(result, result.message)


def unfence(call: Invocation) -> int:
    arguments = UnfenceArguments(_address(call), call.arguments.force, call.arguments.clear_faults)
    result = call.perform(fencing.unfence, arguments)
    return call.report(result, result.message)


def forget(call: Invocation) -> int:
    result = call.perform(fencing.forget, GpuArguments(_address(call)))
    return call.report(result, result.message)


def _address(call: Invocation) -> str:
    return str(manual.parse_address(call.arguments.address))
