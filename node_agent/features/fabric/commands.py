"""The `fabric` command."""

import os
import sys

from node_agent.agent.agent import Agent, Parts
from node_agent.agent.feature import CommandLine
from node_agent.agent.routes import Arguments, ChangeArguments
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.conf.loader import Configuration, Origin
from node_agent.features.fabric import api, hook
from node_agent.features.fabric.model import Strategy
from node_agent.features.fabric.settings import FabricOptions
from node_agent.features.fabric.source import BoardSource
from node_agent.model.errors import AgentError


def add_commands(commands: CommandLine) -> None:
    actions = commands.group("fabric", "manage NVSwitch partitions")
    actions.add("list", "list the partitions", partitions)
    command = actions.add("activate", "activate a free partition", activate, dry_run=True)
    which = command.add_mutually_exclusive_group(required=True)
    which.add_argument("--size", metavar="N", type=int, help="any free partition of this many GPUs")
    which.add_argument("--partition", metavar="ID", type=int, help="the partition with this id")
    command.add_argument(
        "--strategy", choices=list(map(str, Strategy)), help="override [fabric] strategy"
    )
    command = actions.add("deactivate", "deactivate a partition", deactivate, dry_run=True)
    command.add_argument("id", metavar="ID", type=int)
    command.add_argument("--force", action="store_true", help="even if it is in use")
    summary = "send the active list after a restart, and retry what failed"
    actions.add("recover", summary, recover, dry_run=True)
    command = actions.add("hook", "run libvirt's hook; it reads the XML from stdin", libvirt_hook)
    command.add_argument("guest", metavar="GUEST")
    command.add_argument("operation", metavar="OPERATION")
    command.add_argument("rest", metavar="DETAIL", nargs="*")


def partitions(call: Invocation) -> int:
    # If this user may write the state, listing also saves the module ids.
    folder = call.settings.state_path
    may_write = os.access(folder if os.path.exists(folder) else os.path.dirname(folder), os.W_OK)
    result = api.partitions.run(call.agent(dry_run=not may_write), Arguments())
    output.print_warnings(result.warnings)
    if not call.wants_table:
        call.show(result)
        return 0
    rows = (
        (
            *(each.partition_id, each.size, each.state, ",".join(map(str, each.modules))),
            ",".join(gpu.removeprefix("0000:").removesuffix(":00.0") for gpu in each.gpus),
            f"no: {each.why_not}" if each.why_not else "yes",
        )
        for each in result.partitions
    )
    output.print_table(("ID", "SIZE", "STATE", "MODULES", "BUSES", "FREE"), rows)
    return 0


def activate(call: Invocation) -> int:
    given = call.arguments
    if given.size is None:
        named = api.PartitionArguments(str(given.partition))
        result = call.perform(api.activate_named, named, publishes=False)
    else:
        sized = api.SizeArguments(given.size, given.strategy and Strategy(given.strategy))
        result = call.perform(api.activate, sized, publishes=False)
    return call.report(result, nothing=f"Partition {result.partition_id} is active already.")


def deactivate(call: Invocation) -> int:
    named = api.DeactivateArguments(str(call.arguments.id), call.arguments.force)
    result = call.perform(api.deactivate, named, publishes=False)
    return call.report(result, nothing=f"Partition {result.partition_id} is not active.")


def recover(call: Invocation) -> int:
    result = call.perform(api.recover, ChangeArguments(), publishes=False)
    return call.report(result, nothing="Nothing to recover.")


def libvirt_hook(call: Invocation) -> int:
    """Run the hook in this process. It prints no result, which libvirt could take for the XML.

    It takes only the fabric's lock, since the holder of any other may be waiting for libvirt.
    """
    if not (step := hook.STEPS.get(call.arguments.operation)):
        return 0
    guest = hook.parse(sys.stdin.buffer.read().decode(errors="replace"))
    try:
        is_enabled = call.settings.of(FabricOptions).enabled
    except AgentError:
        # A broken configuration must not block a guest that has only a network card.
        plain = Configuration(Origin([os.devnull], sysroot=call.arguments.sysroot)).settings
        host = Agent(plain, Parts(), dry_run=True).sources.read_hardware()
        if hook.facts_if_on_board(host, None, guest):
            raise
        return 0
    if is_enabled:
        agent = call.agent(dry_run=False)
        host, board = agent.sources.read_hardware(), agent.part(BoardSource).read()
        if facts := hook.facts_if_on_board(host, board, guest):
            manager = api.controller(agent).manager
            step(manager, facts, guest, lambda change: print(change, file=sys.stderr))
    return 0
