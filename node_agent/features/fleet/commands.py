"""The commands that ask about many hosts: `preflight`, `fleet`, `rollout` and `explain`."""

import argparse
import itertools
import re
from collections import Counter
from collections.abc import Sequence

from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation, add_kubeconfig, add_saved_fleet, not_empty
from node_agent.documents import Document, to_json
from node_agent.features.fleet import explain as explaining
from node_agent.features.fleet import preflight as draining
from node_agent.features.fleet import reader, tables
from node_agent.features.fleet import rollout as rolling
from node_agent.features.fleet.policy import counts, report, script
from node_agent.features.fleet.policy.request import Flavor
from node_agent.features.fleet.policy.rollout.planner import Target
from node_agent.model.text import counted, listed

_NEAREST = 5
_QUOTED = r"([^\s=,']+)='([^']*)'"


def repeated(command: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    text = f"{text}; may be repeated"
    command.add_argument(
        flag, metavar=metavar, type=not_empty, action="append", default=[], help=text
    )


def add_source(command: argparse.ArgumentParser) -> None:
    add_kubeconfig(command)
    add_saved_fleet(command)


def add_commands(commands: CommandLine) -> None:
    planning = commands.add("preflight", "plan the drain of one host, or of several", preflight)
    repeated(planning, "--host", "NAME", "by default, this host")
    counting = commands.add("fleet", "count the GPUs that can be sold, and the rest", fleet)
    repeated(counting, "--host", "NAME", "only this host")
    repeated(counting, "--zone", "ZONE", "only this zone")
    repeated(counting, "--model", "MODEL", "only this model, such as A100 or 10de:20f1")
    repeated(counting, "--type", "TYPE", "only this vGPU type, such as 4Q or nvidia-746")
    ordering = commands.add("rollout", "order hosts into waves that can be drained", rollout)
    repeated(ordering, "--host", "NAME", "by default, every host with GPUs")
    repeated(ordering, "--zone", "ZONE", "only the hosts of this zone")
    repeated(ordering, "--model", "MODEL", "only the hosts with this model, such as A100")
    repeated(ordering, "--firmware", "VERSION", "leave out hosts whose cards all have it")
    for name in ("driver", "agent"):
        text = f"leave out hosts that have this {name}"
        ordering.add_argument(f"--{name}", metavar="VERSION", type=not_empty, help=text)
    ordering.add_argument("--max-wave", metavar="N", type=_positive, help="the most hosts at once")
    asking = commands.add("explain", "say which hosts could take a GPU flavor", explain)
    given = asking.add_mutually_exclusive_group(required=True)
    given.add_argument("--flavor", metavar="NAME", type=not_empty, help="read it from Nova")
    given.add_argument(
        "--property",
        metavar="KEY=VALUE",
        type=_properties,
        nargs="+",
        action="extend",
        help="an extra spec; resources:VCPU and resources:MEMORY_MB give the size",
    )
    for command in (planning, ordering):
        text = "print the `openstack` commands that carry the plan out, and run none"
        command.add_argument("--commands", action="store_true", help=text)
    for command in (planning, counting, ordering, asking):
        add_source(command)


def preflight(call: Invocation) -> int:
    drain = draining.plan_drain(
        call.remote_settings,
        lambda: call.agent().snapshot(),
        call.arguments.host,
        call.objects(),
    )
    if call.arguments.commands:
        _print_script(call, draining.document(drain), script.of_drain(drain), drain.notes)
        return int(not drain.evictable)
    if not call.wants_table:
        call.show(draining.document(drain))
        return int(not drain.evictable)
    for move in drain.moves:
        source = f" from {move.host}" if drain.hosts[1:] else ""
        print(
            f"{move.name} ({move.id}): {move.strategy}{source} to {move.destination or 'NOWHERE'}"
        )
        print(*map(output.indented, move.reasons), "", sep="\n")
    print(*map(output.wrapped, (report.verdict(drain).message, *drain.notes)), sep="\n")
    for reason, count in drain.left_out.items():
        print(f"Left out: {counted(count, 'host')} {reason}.")
    return int(not drain.evictable)


def fleet(call: Invocation) -> int:
    given = call.arguments
    found = reader.read(call.objects())
    found.hosts = counts.with_shared_labels(found.hosts)
    hosts = found.named(given.host) if given.host else found.hosts.values()
    selection = counts.Selection(given.zone, given.model, given.type)
    document = counts.count(filter(None, map(selection.of, hosts)))
    output.print_warnings(found.notes)
    if call.wants_table:
        tables.print_counts(document, is_filtered=any((given.zone, given.model, given.type)))
    else:
        call.show(document)
    return 0


def rollout(call: Invocation) -> int:
    given = call.arguments
    target = Target(given.driver, given.firmware, given.agent)
    with output.Progress() as progress:
        progress.say("Reading the fleet")
        found = reader.read(call.objects(), reader.everyone)
        progress.say(f"Planning among {counted(len(found.hosts), 'host')}")
        plan = rolling.plan(
            found,
            given.host,
            target,
            given.max_wave,
            lambda done, total: progress.say(f"Planned {done} of {counted(total, 'host')}"),
            counts.Selection(given.zone, given.model),
        )
    if given.commands:
        disabled = {host.name for host in found.hosts.values() if host.unavailable}
        text = script.of_rollout(plan.waves, plan.moves, plan.blocked, disabled)
        _print_script(call, plan, text, plan.notes)
        return int(bool(plan.blocked))
    if not call.wants_table:
        call.show(plan)
        return int(bool(plan.blocked))
    moves = Counter(move.wave for move in plan.moves)
    live = Counter(move.wave for move in plan.moves if move.strategy == "live")
    for number, wave in enumerate(plan.waves, 1):
        sizes = f"{counted(len(wave), 'host')}, {counted(moves[number], 'move')}"
        print(f"Wave {number}: {sizes}, {live[number]} live")
        print(output.indented(" ".join(wave)))
    for each in plan.blocked:
        print(f"Blocked: {each.host}", output.indented(each.message), sep="\n")
    planned, lines = counted(sum(map(len, plan.waves)), "host"), list(plan.notes)
    if plan.done:
        lines.append(f"Already done: {listed(plan.done, 10)}.")
    if plan.cards_needed:
        more = ", ".join(f"{count} {model}" for model, count in sorted(plan.cards_needed.items()))
        lines.append(f"Cards needed for the blocked hosts: {more}.")
    lines.append(f"{planned} in {counted(len(plan.waves), 'wave')}, {len(plan.blocked)} blocked.")
    print("", *map(output.wrapped, lines), sep="\n")
    return int(bool(plan.blocked))


def explain(call: Invocation) -> int:
    flavor = Flavor(dict(itertools.chain(*(call.arguments.property or ()))))
    if call.arguments.flavor:
        from node_agent.features.fleet import flavors

        flavor = flavors.find(call.settings, call.arguments.flavor)
    result = explaining.explain(flavor, reader.read(call.objects()))
    if not call.wants_table:
        call.show(result)
        return int(not result.schedulable)
    steps = [("all hosts", len(result.hosts)), *((each.step, each.hosts) for each in result.steps)]
    output.print_table(("STEP", "HOSTS LEFT"), steps)
    alike: dict[tuple[str | None, ...], list[str]] = {}
    for each in (host for host in result.hosts if not host.fits):
        alike.setdefault((each.step, *each.reasons, each.remedy), []).append(each.name)
    for (step, reason, remedy), names in list(alike.items())[:_NEAREST]:
        print("", output.wrapped(f"Stopped at {step}: {listed(names)}"), sep="\n")
        print(output.indented(str(reason)), output.indented(f"Remedy: {remedy}"), sep="\n")
    fitting = [each.name for each in result.hosts if each.fits]
    verdict = f"{counted(len(fitting), 'host')} could take it now: {listed(fitting, 10)}."
    lines = (*result.notes, verdict if fitting else "No host could take it now.")
    print("", *map(output.wrapped, lines), sep="\n")
    return int(not result.schedulable)


def _print_script(call: Invocation, plan: Document, text: str, notes: Sequence[str]) -> None:
    if call.wants_table:
        output.print_warnings(notes)
        print(text, end="")
    else:
        call.show(to_json(plan) | {"commands": text})


def _positive(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError("it must be a whole number above 0")
    return int(text)


def _properties(text: str) -> list[tuple[str, str]]:
    """Parse KEY=VALUE, or several of them as `openstack flavor show` prints them."""
    text = text.strip().strip("|").strip().removesuffix(",")
    if re.fullmatch(rf"{_QUOTED}(?:,?\s*{_QUOTED})*", text):
        return [(key, value.strip()) for key, value in re.findall(_QUOTED, text)]
    pairs = []
    for part in re.split(r"(?:,\s*|\s+)(?=[^\s=,]+=)", text):
        key, equals, value = part.partition("=")
        if not (equals and re.fullmatch(r"[\w:. -]+", key.strip())):
            raise argparse.ArgumentTypeError("it must be KEY=VALUE, or several with commas between")
        pairs.append((key.strip(), value.strip().strip("'\"")))
    return pairs
