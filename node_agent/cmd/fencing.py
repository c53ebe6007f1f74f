"""The `fence`, `unfence` and `forget` commands."""

import argparse
from collections.abc import Callable

from node_agent.agent import fencing
from node_agent.agent.feature import CommandLine
from node_agent.agent.fencing import (
    FenceAllArguments,
    FenceArguments,
    GpuArguments,
    UnfenceAllArguments,
    UnfenceArguments,
)
from node_agent.cmd.invocation import Invocation, add_host
from node_agent.policy.health import manual


def add_commands(commands: CommandLine) -> None:
    def add(run: Callable[[Invocation], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add(run.__name__, summary, run, dry_run=True)
        command.add_argument("address", metavar="ADDRESS", help="the GPU's PCI address, or all")
        add_host(command)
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
    forgetting = commands.add("forget", "stop listing a GPU that was removed", forget, dry_run=True)
    forgetting.add_argument("address", metavar="ADDRESS", help="the GPU's PCI address")


def fence(call: Invocation) -> int:
    reason = manual.parse_reason(call.arguments.reason)
    if call.arguments.host:
        return _of_remote_host(call, reason)
    if call.arguments.address == manual.ALL:
        of_all = call.perform(fencing.fence_all, FenceAllArguments(reason))
        return call.report(of_all, of_all.message)
    result = call.perform(fencing.fence, FenceArguments(_address(call), reason))
    return call.report(result, result.message)


def unfence(call: Invocation) -> int:
    flags = call.arguments.force, call.arguments.clear_faults
    if call.arguments.host and any(flags):
        from node_agent.cmd import remote_fencing

        return remote_fencing.ask_service(call)
    if call.arguments.host:
        return _of_remote_host(call, None)
    if call.arguments.address == manual.ALL:
        of_all = call.perform(fencing.unfence_all, UnfenceAllArguments(*flags))
        return call.report(of_all, of_all.message)
    result = call.perform(fencing.unfence, UnfenceArguments(_address(call), *flags))
    return call.report(result, result.message)


def forget(call: Invocation) -> int:
    result = call.perform(fencing.forget, GpuArguments(_address(call)))
    return call.report(result, result.message)


def _of_remote_host(call: Invocation, reason: str | None) -> int:
    from node_agent.cmd import remote_fencing

    return remote_fencing.run(call, reason)


def _address(call: Invocation) -> str:
    return str(manual.parse_address(call.arguments.address))
