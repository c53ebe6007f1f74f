"""`layout order`, by which a host without Kubernetes takes its part of a plan of `reslice`."""

import getpass
import json
import os
import time

from node_agent import files
from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.cmd.invocation import Invocation
from node_agent.documents import Document, parse
from node_agent.features.layout.source import LayoutSource, takes_orders
from node_agent.model.errors import BadInput
from node_agent.model.order import LAPSES_AFTER, Orders
from node_agent.model.outcome import Change
from node_agent.model.text import one_line
from node_agent.policy import orders
from node_agent.status import CardChange

_MAX_BYTES = 32 << 20


class _Plan(Document):
    cards: list[CardChange]


class OrderChanges(Changes):
    """The orders that are new, and how many of this host's cards the plan names in all."""

    cards: int


def order(call: Invocation, agent: Agent) -> int:
    settings = agent.settings
    if settings.kubernetes.enabled:
        cause = "This host takes its orders from its Hypervisor"
        raise BadInput("BadArguments", cause, "Run `node-agent reslice` with --apply.")
    if not takes_orders(settings):
        cause = "This host takes no orders, since it cannot restart Nova by itself"
        raise BadInput("BadConfiguration", cause, "Set [nova] managed_file and restart_command.")
    source = agent.part(LayoutSource)
    own = [change for change in _read(call.arguments.plan) if change.host == settings.host]
    result = OrderChanges(*Changes.none(call.arguments.dry_run).fields(), len(own))
    present = {card.tag for card in agent.store.read().history.cards if card.tag}
    changes = []
    for change in own:
        if change.to and change.card not in present:
            result.warnings.append(f"The card that the plan has at {_place(change)} has left.")
        elif not _is_ordered(change, source):
            changes.append(change)
            detail = one_line(change.to or "its layout", 80)
            result.changes.append(Change("layout", "order", _place(change), detail))
    who = one_line(os.environ.get("SUDO_USER") or getpass.getuser(), 200)

    def with_changes(old: Orders) -> Orders:
        return Orders(tuple(orders.changed(old.orders, changes, present, who, time.time())))

    if changes and not result.dry_run:
        source.orders.update(with_changes)
    return call.report(result, nothing="Nothing to change.")


def _is_ordered(change: CardChange, source: LayoutSource) -> bool:
    """Whether the change is on record. An order that was declined or has lapsed is given anew."""
    found = next((each for each in source.orders.read().orders if each.card == change.card), None)
    if found is None or found.type != change.to:
        return found is None and change.to is None
    cards = source.record.read().cards.values()
    if any(card.order == found for card in cards):
        return True
    is_declined = any(card.declined == found.time for card in cards)
    return not is_declined and time.time() - found.time < LAPSES_AFTER


def _place(change: CardChange) -> str:
    return one_line(change.pci_address or change.card, 80)


def _read(path: str) -> list[CardChange]:
    remedy = "Save it with `node-agent reslice ... --format json > FILE`."
    try:
        return parse(json.loads(files.read_text(path, _MAX_BYTES)), _Plan).cards
    except OSError as error:
        raise BadInput("BadPlan", f"Cannot read {path}: {error.strerror}", remedy) from None
    except (ValueError, RecursionError) as error:
        cause = f"{path} is not a plan of `reslice` ({one_line(str(error))})"
        raise BadInput("BadPlan", cause, remedy) from None
