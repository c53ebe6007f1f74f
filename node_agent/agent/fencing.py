"""`fence`, `unfence` and `forget`. Each records its change, and then makes a pass."""

import time
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import Arguments, ChangeArguments, route
from node_agent.agent.scan_requests import WHOLE_HOST, Scope
from node_agent.documents import Document
from node_agent.model.errors import BadInput, Refused
from node_agent.model.health import (
    BY_ANNOTATION,
    BY_COMMAND,
    BY_FAULT,
    BY_FINDING,
    Effects,
    GpuHealth,
)
from node_agent.model.history import REASON_LIMIT, Card, History
from node_agent.model.host import Host
from node_agent.model.hypervisor import FENCE_ANNOTATION
from node_agent.model.pci import PciAddress
from node_agent.model.reasons import Reason
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import counted
from node_agent.policy.health import manual, report
from node_agent.state import locks
from node_agent.state.record import State
from node_agent.status import FenceStatus

ADDRESS_PATTERN = r"^([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[01][0-9a-fA-F]\.[0-7]$"


class GpuArguments(ChangeArguments):
    """The GPU that an operation is for."""

    address: Annotated[
        str,
        Meta(
            description="The PCI address of a card, or of one of its VFs.",
            examples=["0000:17:00.0"],
            extra_json_schema={"pattern": ADDRESS_PATTERN},
        ),
    ]


_Reason = Annotated[str, Meta(min_length=1, max_length=REASON_LIMIT)]
_Force = Annotated[bool, Meta(description="Release others' reservations too.")]
_ClearFaults = Annotated[bool, Meta(description="Clear the faults too.")]


class FenceArguments(GpuArguments):
    """Why the GPU is fenced, for whoever finds the fence."""

    reason: _Reason


class FenceAllArguments(ChangeArguments):
    """Why all GPUs are fenced, for whoever finds the fences."""

    reason: _Reason


class UnfenceArguments(GpuArguments):
    """How much is to be released."""

    force: _Force = False
    clear_faults: _ClearFaults = False


class UnfenceAllArguments(ChangeArguments):
    """How much is to be released, of every GPU."""

    force: _Force = False
    clear_faults: _ClearFaults = False


class Fences(Document):
    """The host's fences."""

    fences: list[FenceStatus]


class GpuChanges(Changes):
    """What an operation on one GPU has changed, and the GPU's fence afterwards."""

    pci_address: str
    message: str
    fence: FenceStatus | None


class FenceChanges(Changes):
    """What an operation on several GPUs has changed, and their fences afterwards."""

    message: str
    fences: list[FenceStatus]


_CardChange = Callable[[State, Card, Host], History]


@route("GET", "/v1/fences")
def fences(agent: Agent, arguments: Arguments) -> Fences:
    """List the fences."""
    return Fences(_fences(agent.snapshot()))


@route("PUT", "/v1/fences/{address}")
def fence(agent: Agent, arguments: FenceArguments) -> GpuChanges:
    """Fence a GPU."""
    (card,), snapshot, outcome = _fence(agent, arguments.address, arguments.reason)
    result = _of_one(card, snapshot, outcome)
    if result.fence and result.fence.effective:
        result.message = f"{card.address} is fenced. It depends on this: {result.fence.depends_on}"
    elif result.fence:
        result.message = f"The fence on {card.address} is recorded."
    return result


@route("PUT", "/v1/fences")
def fence_all(agent: Agent, arguments: FenceAllArguments) -> FenceChanges:
    """Fence every GPU."""
    cards, snapshot, outcome = _fence(agent, None, arguments.reason)
    holding = sum(gpu.fence_holds for gpu in snapshot.health.gpus.values())
    message = f"Fenced: {holding} of {counted(len(cards), 'GPU')}."
    return FenceChanges(*outcome.fields(), message, _fences(snapshot))


@route("DELETE", "/v1/fences/{address}")
def unfence(agent: Agent, arguments: UnfenceArguments) -> GpuChanges:
    """Lift the fence that was made by hand, and on request clear the GPU's faults."""
    address = manual.parse_address(arguments.address)
    faulty_switches = {fault.switch for fault in agent.store.read().history.switch_faults}
    if arguments.clear_faults and address in faulty_switches:
        return _clear_switch(agent, address)
    (card,), snapshot, outcome = _unfence(agent, arguments.address, arguments)
    result = _of_one(card, snapshot, outcome)
    now = snapshot.health.gpus.get(card.address)
    result.message = f"The agent has no fence on {card.address}."
    if now and now.is_fenced:
        result.message = f"{card.address} is {report.standing(now)}."
        if BY_COMMAND in card.fences:
            result.message += " The fence by hand is lifted."
    if arguments.clear_faults and (cleared := _cleared(card, now)):
        result.message += f" Cleared: {', '.join(cleared)}."
    return result


@route("DELETE", "/v1/fences")
def unfence_all(agent: Agent, arguments: UnfenceAllArguments) -> FenceChanges:
    """Lift every fence that was made by hand, and on request clear the GPUs' faults."""
    cards, snapshot, outcome = _unfence(agent, None, arguments)
    free = sum(not gpu.is_fenced for gpu in snapshot.health.gpus.values())
    message = f"Without a fence: {free} of {counted(len(cards), 'GPU')}."
    return FenceChanges(*outcome.fields(), message, _fences(snapshot))


def _fence(agent: Agent, address: str | None, text: str) -> tuple[list[Card], Snapshot, Changes]:
    reason = manual.parse_reason(text)

    def change(state: State, card: Card, _: Host) -> History:
        return manual.fence(state.history, card, reason, time.time())

    # A fence must not wait for libvirt, for DCGM or for another card.
    cards, snapshot, result = _apply(agent, address, change, anew=False)
    for card in cards:
        now = snapshot.health.gpus.get(card.address)
        if not (now and now.fence):
            cause = f"Someone has unfenced {card.address} meanwhile"
            result.fail(Refused("FenceLifted", cause, "Agree with them, and fence it again."))
        elif not now.fence_holds:
            cause = f"{card.address} is still schedulable. {now.fence.effect.depends_on}"
            result.fail(
                Refused(Reason.FENCE_INEFFECTIVE, cause, "The fence works as soon as it can.")
            )
    return cards, snapshot, result


def _clear_switch(agent: Agent, switch: PciAddress) -> GpuChanges:
    def change(state: State, _: Host) -> History:
        return manual.clear_switch(state.history, switch)

    outcome = agent.reconcile(change).changes
    message = f"The faults of the NVSwitch {switch} are cleared."
    return GpuChanges(*outcome.fields(), str(switch), message, None)


def _unfence(
    agent: Agent, address: str | None, wish: UnfenceArguments | UnfenceAllArguments
) -> tuple[list[Card], Snapshot, Changes]:
    on_record = agent.store.read().history
    lifted_on: set[PciAddress] = set()

    def change(state: State, card: Card, _: Host) -> History:
        attended = {source for part in agent.reconcilers for source in part.fence_sources()}
        is_busy = locks.is_card_locked(agent.settings.state_path, card.address)
        after = (
            manual.force_release(card) if wish.force else manual.unfence(card, attended, is_busy)
        )
        if after.fence_requests != card.fence_requests:
            lifted_on.add(card.address)
        history = state.history.with_card(after)
        # Among all the cards, one that is still gone keeps its fence, and stops no other.
        is_gone = any(fault.is_absence for fault in card.faults)
        if wish.clear_faults and (address or not is_gone):
            known = on_record.card(card.address)
            return manual.clear_faults(history, card.address, known.faults if known else ())
        return history

    cards, snapshot, result = _apply(agent, address, change, release=wish.force)
    still_reserved = (agent.observed.effects.value or Effects()).still_reserved
    # A one-time-use card is rightly reserved for as long as it has its tenant.
    still_reserved -= {held.card for held in snapshot.usage.holdings if held.whole}
    refusals = []
    for card in cards:
        now = snapshot.health.gpus.get(card.address)
        if wish.clear_faults and (card.hold or _cleared(card, now)):
            lifted_on.add(card.address)
        if now and now.is_fenced:
            refusals.append(_why_it_stays(now, wish.clear_faults))
        elif card.address in still_reserved:
            cause = f"{card.address} stays reserved, by someone else or until it has been cleaned"
            remedy = f"If it is fit for a guest, run `node-agent unfence --force {card.address}`."
            refusals.append(Refused("StillReserved", cause, remedy))
    has_released = any(made.system == "placement" for made in result.changes)
    if not (lifted_on or has_released or refusals):
        refusals.append(_not_fenced(cards, is_one=address is not None))
    result.fail(*refusals)
    _require_saved(agent, result)
    return cards, snapshot, result


def _not_fenced(cards: list[Card], is_one: bool) -> Refused:
    subject = cards[0].address if is_one else "This host"
    remedy = "Nothing has changed."
    if any(card.faults for card in cards):
        remedy = "To clear its faults, add --clear-faults."
    return Refused("NotFenced", f"{subject} has no fence to lift", remedy)


def _cleared(before: Card, now: GpuHealth | None) -> list[str]:
    left = (now.message or "") if now else ""
    return [fault.reason for fault in before.faults if fault.message not in left]


def _why_it_stays(gpu: GpuHealth, has_cleared: bool) -> Refused:
    assert gpu.fence
    start = f"The fence on {gpu.address} stays"
    sources = gpu.fence.sources
    if BY_ANNOTATION in sources:
        cause = f"{start}, for the Hypervisor's annotation {FENCE_ANNOTATION}"
        return Refused("FencedByAnnotation", cause, "Remove it from the annotation.")
    if BY_FINDING in sources:
        cause = f"{start}, for a finding. {gpu.fence.reason}"
        return Refused("FencedByFinding", cause, "See `node-agent doctor` for the remedy.")
    if BY_FAULT not in sources:
        cause = f"{start} until {gpu.fence.until}. {gpu.fence.reason}"
        return Refused("FencedByWork", cause, "If it is fit for a guest as it is, add --force.")
    if has_cleared:
        cause = f"{start}, for a fault that is new or still reported. {gpu.message}"
        return Refused("NewFault", cause, "Once that has been seen to, clear its faults again.")
    remedy = f"If it has been seen to, run `node-agent unfence {gpu.address} --clear-faults`."
    return Refused("FencedByFault", f"{start} until {gpu.fence.until}. {gpu.fence.reason}", remedy)


@route("DELETE", "/v1/gpus/{address}")
def forget(agent: Agent, arguments: GpuArguments) -> GpuChanges:
    """Forget a GPU that was removed."""

    def change(state: State, card: Card, host: Host) -> History:
        history = manual.forget(state.history, card, state.gpus, host)
        state.gpus = tuple(gpu for gpu in state.gpus if gpu.address != card.address)
        return history

    (card,), snapshot, outcome = _apply(agent, arguments.address, change)
    result = _of_one(card, snapshot, outcome)
    result.message = f"{card.address} ({card.vendor} {card.model}) is forgotten."
    _require_saved(agent, result)
    return result


def _apply(
    agent: Agent, text: str | None, change: _CardChange, release: bool = False, anew: bool = True
) -> tuple[list[Card], Snapshot, Changes]:
    """Change one card, or all for None, and make a pass. Return the cards as they were before."""
    address = None if text is None else manual.parse_address(text)
    found: list[Card] = []
    released: set[PciAddress] = set()

    def on_cards(state: State, host: Host) -> History:
        if state.withdrawn:
            remedy = "Run `node-agent sync` first."
            raise Refused("Withdrawn", "The agent has withdrawn from this host", remedy)
        found[:] = state.history.cards
        if address:
            found[:] = [manual.card_at(address, state.history, state.gpus)]
        if not found:
            raise BadInput("NoSuchGpu", "This host has no GPU", "See `node-agent discover`.")
        for card in found:
            state.history = change(state, card, host)
            if release:
                released.add(card.address)
        return state.history

    scope = Scope.of([address]) if address and not anew else WHOLE_HOST
    reconciled = agent.reconcile(on_cards, released, anew, scope=scope)
    if address:
        reconciled.changes.drop_other_cards(found[0].address, reconciled.snapshot)
    return found, reconciled.snapshot, reconciled.changes


def _of_one(card: Card, snapshot: Snapshot, outcome: Changes) -> GpuChanges:
    name = str(card.address)
    standing = next((status for status in _fences(snapshot) if status.pci_address == name), None)
    return GpuChanges(*outcome.fields(), name, "", standing)


def _require_saved(agent: Agent, result: Changes) -> None:
    if cause := agent.store.not_saved():
        remedy = "Until it can be, a restart brings back what has just been removed."
        result.fail(BadInput("StateUnusable", cause, remedy))


def _fences(snapshot: Snapshot) -> list[FenceStatus]:
    return report.fences(snapshot.health)
