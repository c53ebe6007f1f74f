"""`fence`, `unfence` and `forget`. Each records its order, and then makes a pass itself."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from oslo_config import cfg

from node_agent.agent import survey, sync
from node_agent.model.errors import BadInput, Refused
from node_agent.model.health import Effects
from node_agent.model.history import Card, History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.text import one_line
from node_agent.policy.describe import Json
from node_agent.policy.health import manual, report
from node_agent.policy.health.annotation import REASON_LIMIT
from node_agent.state.record import State


@dataclass(frozen=True, slots=True)
class Outcome:
    address: PciAddress
    result: sync.Result
    message: str
    fence: Json | None = None

    def document(self) -> Json:
        return {"pciAddress": str(self.address), "message": self.message, "fence": self.fence}


def fence(conf: cfg.ConfigOpts, address: str, reason: str, dry_run: bool) -> Outcome:
    if not (words := one_line(reason, REASON_LIMIT)):
        raise BadInput("BadReason", "The reason is empty", "Say why, for whoever finds the fence.")
    card, result = _carry_out(
        conf,
        address,
        dry_run,
        lambda state, card, _: manual.fence(state.history, card, words, time.time()),
    )
    made = _fence_of(conf, card, result)
    assert made
    if made["effective"]:
        message = f"{card.address} is fenced. It depends on this: {made['dependsOn']}"
    else:
        message = f"The fence on {card.address} is recorded."
        cause = f"{card.address} can still be scheduled. {made['dependsOn']}"
        result.errors.append(
            Refused("FenceIneffective", cause, "The fence works as soon as it can.")
        )
    return Outcome(card.address, result, message, made)


def unfence(conf: cfg.ConfigOpts, address: str, force: bool, dry_run: bool) -> Outcome:
    on_record = survey.open_store(conf, dry_run=True).read().history

    def order(state: State, card: Card, _: Host) -> History:
        known = on_record.card(card.address)
        return manual.unfence(state.history, card, known.faults if known else ())

    card, result = _carry_out(conf, address, dry_run, order, force)
    assert result.snapshot
    now = result.snapshot.health.gpus[card.address]
    released = any(change.system == "placement" for change in result.changes)
    if now.is_fenced:
        cause = (
            f"{card.address} stays fenced, for a fault that is new or still reported. {now.message}"
        )
        result.errors.append(
            Refused("NewFault", cause, "Once that has been seen to, unfence it again.")
        )
    elif card.address in (result.effects or Effects()).still_reserved:
        cause = f"{card.address} stays reserved, by someone else or until it has been cleaned"
        remedy = f"If it is fit for a guest, run `node-agent unfence --force {card.address}`."
        result.errors.append(Refused("StillReserved", cause, remedy))
    elif not (card.hold or card.by_command or card.faults or released):
        result.errors.append(
            Refused("NotFenced", f"{card.address} is not fenced", "Nothing has changed.")
        )
    cleared = [each.reason for each in card.faults if each.message not in (now.message or "")]
    message = (
        f"{card.address} is fenced."
        if now.is_fenced
        else f"The agent has no fence on {card.address}."
    )
    message += f" Cleared: {', '.join(cleared)}." if cleared else ""
    return Outcome(card.address, result, message, _fence_of(conf, card, result))


def forget(conf: cfg.ConfigOpts, address: str, dry_run: bool) -> Outcome:
    def order(state: State, card: Card, host: Host) -> History:
        history = manual.forget(state.history, card, state.gpus, host)
        state.gpus = tuple(gpu for gpu in state.gpus if gpu.address != card.address)
        return history

    card, result = _carry_out(conf, address, dry_run, order)
    message = f"{card.address} ({card.vendor} {card.model}) is forgotten."
    return Outcome(card.address, result, message)


def _carry_out(
    conf: cfg.ConfigOpts,
    text: str,
    dry_run: bool,
    change: Callable[[State, Card, Host], History],
    force: bool = False,
) -> tuple[Card, sync.Result]:
    """Returns the card as it was before."""
    address = manual.parse_address(text)
    read = survey.reader(conf)
    found: list[Card] = []
    release: set[PciAddress] = set()

    def order(state: State, host: Host) -> History:
        if state.withdrawn:
            remedy = "Run `node-agent sync` first."
            raise Refused("Withdrawn", "The agent has withdrawn from this host", remedy)
        found.append(manual.card_at(address, state.history, state.gpus))
        if force:
            release.add(found[-1].address)
        return change(state, found[-1], host)

    result = sync.make_pass(conf, read, survey.open_store(conf, dry_run), dry_run, order, release)
    return found[-1], result


def _fence_of(conf: cfg.ConfigOpts, card: Card, result: sync.Result) -> Json | None:
    assert result.snapshot
    reported = (result.effects or Effects()).fences
    listed = report.fences(result.snapshot.health, reported, conf.placement.enabled)
    return next((each for each in listed if each["pciAddress"] == str(card.address)), None)
