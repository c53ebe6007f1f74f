"""`fence`, `unfence` and `forget`. Each records its change, and then makes a pass."""

import time
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import Arguments, ChangeArguments, route
from node_agent.documents import Document, convert
from node_agent.model.errors import Refused
from node_agent.model.health import Effects
from node_agent.model.history import Card, History
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import manual, report
from node_agent.policy.health.annotation import REASON_LIMIT
from node_agent.state.record import State

_ADDRESS = r"^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[01][0-9a-fA-F]\.[0-7]$"


class GpuArguments(ChangeArguments):
    """The GPU that an operation is for."""

    address: Annotated[
        str,
        Meta(
            description="The PCI address of a card, or of one of its VFs.",
            examples=["0000:17:00.0"],
            extra_json_schema={"pattern": _ADDRESS},
        ),
    ]


class FenceArguments(GpuArguments):
    """Why the GPU is fenced, for whoever finds the fence."""

    reason: Annotated[str, Meta(min_length=1, max_length=REASON_LIMIT)]


class UnfenceArguments(GpuArguments):
    """How much is to be released."""

    force: Annotated[bool, Meta(description="Release others' reservations too.")] = False


class FenceStatus(Document, omit_defaults=True):
    """A fence, and whether it keeps its GPU out of scheduling."""

    pci_address: str
    sources: list[str]
    reason: str
    since: str
    until: str
    enforced: bool
    effective: bool
    depends_on: str
    lifts_at: str | None = None
    method: str | None = None


class Fences(Document):
    """The host's fences."""

    fences: list[FenceStatus]


class GpuChanges(Changes):
    """What an operation on one GPU has changed, and the GPU's fence afterwards."""

    pci_address: str
    message: str
    fence: FenceStatus | None


@route("GET", "/v1/fences")
def fences(agent: Agent, arguments: Arguments) -> Fences:
    """List the fences."""
    return Fences(_fences(agent, agent.snapshot()))


@route("PUT", "/v1/fences/{address}")
def fence(agent: Agent, arguments: FenceArguments) -> GpuChanges:
    """Fence a GPU."""
    reason = manual.parse_reason(arguments.reason)

    def change(state: State, card: Card, _: Host) -> History:
        return manual.fence(state.history, card, reason, time.time())

    # Neither a hung libvirt nor DCGM may delay a fence.
    card, _, result = _apply(agent, arguments.address, change, anew=False)
    assert result.fence
    if result.fence.effective:
        result.message = f"{card.address} is fenced. It depends on this: {result.fence.depends_on}"
    else:
        result.message = f"The fence on {card.address} is recorded."
        cause = f"{card.address} can still be scheduled. {result.fence.depends_on}"
        result.fail(Refused("FenceIneffective", cause, "The fence works as soon as it can."))
    return result


@route("DELETE", "/v1/fences/{address}")
def unfence(agent: Agent, arguments: UnfenceArguments) -> GpuChanges:
    """Unfence a GPU."""
    on_record = agent.store.read().history

    def change(state: State, card: Card, _: Host) -> History:
        known = on_record.card(card.address)
        return manual.unfence(state.history, card, known.faults if known else ())

    card, snapshot, result = _apply(agent, arguments.address, change, release=arguments.force)
    address, now = card.address, snapshot.health.gpus[card.address]
    released = any(each.system == "placement" for each in result.changes)
    if now.is_fenced:
        cause = f"{address} stays fenced, for a fault that is new or still reported. {now.message}"
        result.fail(Refused("NewFault", cause, "Once that has been seen to, unfence it again."))
    elif address in (agent.observed.effects.value or Effects()).still_reserved:
        cause = f"{address} stays reserved, by someone else or until it has been cleaned"
        remedy = f"If it is fit for a guest, run `node-agent unfence --force {address}`."
        result.fail(Refused("StillReserved", cause, remedy))
    elif not (card.hold or card.by_command or card.faults or released):
        result.fail(Refused("NotFenced", f"{address} is not fenced", "Nothing has changed."))
    cleared = [each.reason for each in card.faults if each.message not in (now.message or "")]
    result.message = (
        f"{address} is fenced." if now.is_fenced else f"The agent has no fence on {address}."
    )
    result.message += f" Cleared: {', '.join(cleared)}." if cleared else ""
    return result


@route("DELETE", "/v1/gpus/{address}")
def forget(agent: Agent, arguments: GpuArguments) -> GpuChanges:
    """Forget a GPU that was removed."""

    def change(state: State, card: Card, host: Host) -> History:
        history = manual.forget(state.history, card, state.gpus, host)
        state.gpus = tuple(gpu for gpu in state.gpus if gpu.address != card.address)
        return history

    card, _, result = _apply(agent, arguments.address, change)
    result.message = f"{card.address} ({card.vendor} {card.model}) is forgotten."
    return result


def _apply(
    agent: Agent,
    text: str,
    change: Callable[[State, Card, Host], History],
    release: bool = False,
    anew: bool = True,
) -> tuple[Card, Snapshot, GpuChanges]:
    """Make the change and a pass. Return the card as it was before, the snapshot and the result."""
    address = manual.parse_address(text)
    found: list[Card] = []
    released: set[PciAddress] = set()

    def on_card(state: State, host: Host) -> History:
        if state.withdrawn:
            remedy = "Run `node-agent sync` first."
            raise Refused("Withdrawn", "The agent has withdrawn from this host", remedy)
        found.append(manual.card_at(address, state.history, state.gpus))
        if release:
            released.add(found[-1].address)
        return change(state, found[-1], host)

    snapshot, result = agent.reconcile(on_card, released, anew)
    name = str(found[-1].address)
    standing = next((each for each in _fences(agent, snapshot) if each.pci_address == name), None)
    return found[-1], snapshot, GpuChanges(*result.fields(), name, "", standing)


def _fences(agent: Agent, snapshot: Snapshot) -> list[FenceStatus]:
    effects = (agent.observed.effects.value or Effects()).fences
    listed = report.fences(snapshot.health, effects, agent.settings.placement.enabled)
    return convert(listed, list[FenceStatus])
