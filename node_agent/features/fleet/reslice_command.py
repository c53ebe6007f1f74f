"""The `reslice` command."""

import argparse
import contextlib
import functools
import itertools
import re
import time
from collections.abc import Collection, Mapping

from node_agent.agent.changes import Changes
from node_agent.agent.feature import CommandLine
from node_agent.cmd import output
from node_agent.cmd.invocation import Invocation
from node_agent.conf.placement_login import has_client_login
from node_agent.features.fleet import reader
from node_agent.features.fleet import reslice as planning
from node_agent.features.fleet.commands import add_source, repeated
from node_agent.features.fleet.policy.counts import Selection
from node_agent.features.fleet.policy.reslice.wishes import Wish
from node_agent.features.fleet.reader import Fleet
from node_agent.features.fleet.reslice import ReslicePlan
from node_agent.model.errors import AgentError, BadInput
from node_agent.model.text import counted

_COLUMNS = ("TYPE", "WANTED", "FREE NOW", "UNDER WAY", "FOR DRAINS", "FREE AFTER")
_MOST_LINES = 20


def add_command(commands: CommandLine) -> None:
    command = commands.add(
        "reslice", "reshape idle cards until enough of each type is free", reslice
    )
    what = command.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--free",
        metavar="TYPE=N",
        type=_wish,
        action="append",
        help="how many of a vGPU type, or of a model's whole cards, should be free; give it for "
        "the types to take from too",
    )
    what.add_argument("--undo", action="store_true", help="return cards to their layout")
    command.add_argument("--apply", action="store_true", help="order it, and do not only plan it")
    repeated(command, "--host", "NAME", "only this host")
    repeated(command, "--zone", "ZONE", "only this zone")
    repeated(command, "--model", "MODEL", "only this model")
    command.add_argument(
        "--rest",
        metavar="SECONDS",
        type=_seconds,
        default=planning.REST_SECONDS,
        help="how long a card is left alone after a change; an hour by default",
    )
    add_source(command)


def reslice(call: Invocation) -> int:
    outcome = Changes.none(dry_run=False)
    if not call.arguments.apply:
        plan = _plan(call, _read(call))
    elif call.arguments.fleet:
        cause = "--apply writes to the cluster, and so does not go with --fleet"
        remedy = "Save the plan with --format json, and give it to each host's `layout order`."
        raise BadInput("BadArguments", cause, remedy)
    else:
        plan = _apply(call, outcome)
    output.print_warnings(plan.warnings)
    if call.wants_table:
        _print(plan, is_from_cluster=not call.arguments.fleet)
    else:
        call.show(plan)
    return call.report_errors(outcome.errors) or int(not plan.feasible)


def _apply(call: Invocation, outcome: Changes) -> ReslicePlan:
    from node_agent.cmd.remote import connected
    from node_agent.features.fleet.reslice_orders import OrderBook

    with connected(call.remote_settings) as api:
        book = OrderBook(api, call.remote_settings)
        with book.held():
            fleet = _read(call)
            plan = _plan(call, fleet)
            planned, plan.cards = plan.cards, []
            for host, group in itertools.groupby(planned, lambda change: change.host):
                changes, shapes = list(group), fleet.hosts[host].shapes
                assert shapes
                if outcome.attempt(functools.partial(book.write, host, shapes, changes)):
                    plan.cards += changes
    plan.applied = True
    return plan


def _read(call: Invocation, guests_of: Collection[str] = ()) -> Fleet:
    return reader.read(call.objects(), guests_of.__contains__, True)


def _plan(call: Invocation, fleet: Fleet) -> ReslicePlan:
    given = call.arguments
    selection = Selection(given.zone, given.model)
    if given.undo:
        return planning.undo(fleet, given.host, selection)

    def with_guests(names: Collection[str]) -> Fleet:
        # A pipe cannot be read again, and has been read with all guests.
        return fleet if call.objects().is_pipe else _read(call, names)

    question = planning.Question(given.free, time.time(), given.host, selection, given.rest)
    return planning.plan(fleet, question, with_guests=with_guests, flavors=lambda: _flavors(call))


def _flavors(call: Invocation) -> list[Mapping[str, str]] | None:
    """Return Nova's flavors, if there are credentials with which they can be read."""
    if call.settings.placement_login or has_client_login():
        from node_agent.features.fleet import flavors

        with contextlib.suppress(AgentError):
            return [flavor.properties for _, flavor in flavors.every(call.settings)]
    return None


def _print(plan: ReslicePlan, is_from_cluster: bool) -> None:
    if plan.types:
        rows = (
            (t.type, t.wanted, t.before, t.under_way, t.for_drains, t.after) for t in plan.types
        )
        output.print_table(_COLUMNS, rows)
        print()
    if plan.cards:
        cards = plan.cards[:_MOST_LINES]
        table = (
            (card.host, card.pci_address, card.model, card.was, card.to or "its layout")
            for card in cards
        )
        output.print_table(("HOST", "GPU", "MODEL", "IS", "BECOMES"), table)
        more = len(plan.cards) - len(cards)
        print(f"... and {more} more, which --format json lists.\n" if more else "")
    for move in plan.moves:
        way = f"{move.strategy} from {move.host} to {move.destination}"
        print(f"Migrate {move.name} ({move.id}) {way}.")
    lines = [*plan.notes]
    if not plan.feasible:
        lines += (f"Left out: {counted(n, 'idle card')} {why}." for why, n in plan.left_out.items())
        lines.append("The idle cards that the other named types can spare are not enough.")
    hosts = counted(len({card.host for card in plan.cards}), "host")
    size = f"{counted(len(plan.cards), 'card')} on {hosts}"
    if not plan.cards:
        lines.append("No card is changed.")
    elif plan.applied:
        lines.append(f"Ordered: {size}. `node-agent fleet` shows the hosts that are not done yet.")
    else:
        how = "Add --apply to order it."
        if not is_from_cluster:
            how = "Save it with --format json, for the playbook c5c3.node_agent.reslice."
        lines.append(f"This would change {size}. {how}")
    print(*map(output.wrapped, lines), sep="\n")


def _wish(text: str) -> Wish:
    found = re.fullmatch(r"\s*([^=]*[^=\s])\s*=\s*([0-9]{1,7})\s*", text)
    if not found:
        raise argparse.ArgumentTypeError("it must be TYPE=N, such as L40S-12Q=240 or L40S=4")
    return Wish(found[1], int(found[2]))


def _seconds(text: str) -> float:
    if not (text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError("it must be a whole number of seconds")
    return float(text)
