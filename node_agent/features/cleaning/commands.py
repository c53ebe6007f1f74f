"""The `clean` and `reset` commands. They run in their own process: the service is confined."""

import functools
from collections.abc import Callable

from node_agent.agent.agent import Agent
from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_force
from node_agent.features.cleaning import cleaning, repair
from node_agent.features.cleaning.outcome import Outcome
from node_agent.model.errors import AgentError
from node_agent.model.health import Effects
from node_agent.model.pci import PciAddress
from node_agent.model.text import sentence
from node_agent.policy.health import manual, report


def add_commands(commands: CommandLine) -> None:
    summary = "reset and check an idle GPU, and release it if it passes"
    cleans = commands.add("clean", summary, clean, dry_run=True)
    resets = commands.add("reset", "try to bring an idle, faulty GPU back", reset, dry_run=True)
    for command in (cleans, resets):
        command.add_argument("address", metavar="ADDRESS", help="the GPU's PCI address")
        add_force(command)
    cleans.add_argument(
        "--accept-rom", action="store_true", help="take its ROM as it is, after a firmware update"
    )
    cleans.add_argument(
        "--accept-settings",
        action="store_true",
        help="take its ECC, MIG mode, confidential mode and protected PCIe as they are",
    )


def clean(call: Invocation) -> int:
    options = call.arguments
    accepted = cleaning.Accepted(options.accept_rom, options.accept_settings)
    operation = functools.partial(cleaning.clean, accepted=accepted, force=options.force)
    return _run(call, operation)


def reset(call: Invocation) -> int:
    return _run(call, functools.partial(repair.reset, force=call.arguments.force))


def _run(call: Invocation, operation: Callable[[Agent, PciAddress], Outcome]) -> int:
    address = manual.parse_address(call.arguments.address)
    agent = call.writer(publishes=True)
    address = agent.scanner.card(address).address
    with agent.changes.collecting() as made, call.showing_progress(agent, f"Fencing {address}"):
        try:
            result = operation(agent, address)
        except AgentError as error:
            result = Outcome.start(address, agent.dry_run)
            result.fail(error)
    made.drop_other_cards(address, agent.snapshot())
    result.changes[:0] = made.changes
    summary = None
    if result.passed and not result.dry_run:
        if not result.errors:
            result.message += f" {_standing(agent, address)}"
        summary = result.message
    if call.wants_table and result.checks:
        rows = ((check.name, check.result.upper(), check.message) for check in result.checks)
        output.print_table(("CHECK", "RESULT", "MESSAGE"), rows)
        print()
    return call.report(result, summary)


def _standing(agent: Agent, address: PciAddress) -> str:
    gpu = agent.snapshot().health.gpus[address]
    if gpu.fence:
        return sentence(report.fence_sentence(gpu, "It"))
    if address in (agent.observed.effects.value or Effects()).still_reserved:
        return "Its provider is still reserved."
    return "It has no fence."
