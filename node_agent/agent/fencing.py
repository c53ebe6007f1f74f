"""`fence`, `unfence` and `forget`. Each records its change, and then makes a pass."""

import time
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

from node_agent.agent.agent import Agent
from node_agent.agent.changes import Changes
from node_agent.agent.routes import Arguments, ChangeArguments, route
from node_agent.documents import Document, convert
from node_agent.model.errors import BadInput, Refused
from node_agent.model.health import BY_ANNOTATION, BY_FAULT, BY_FINDING, Effects, GpuHealth
from node_agent.model.history import REASON_LIMIT, Card, History
from node_agent.model.host import Host
from node_agent.model.hypervisor import FENCE_ANNOTATION
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy.health import manual, report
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
    clear_faults: Annotated[bool, Meta(description="Clear its faults too.")] = False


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
    return Fences(_fences(agent.snapshot()))


@route("PUT", "/v1/fences/{address}")
def fence(agent: Agent, arguments: FenceArguments) -> GpuChanges:
    """Fence a GPU."""
    reason = manual.parse_reason(arguments.reason)

    def change(state: State, card: Card, _: Host) -> History:
        return manual.fence(state.history, card, reason, time.time())

    # Neither a hung libvirt nor DCGM may delay a fence.
    card, _, result = _apply(agent, arguments.address, change, anew=False)
    if result.fence is None:
        cause = f"Someone has unfenced {card.address} meanwhile"
        result.fail(Refused("FenceLifted", cause, "Agree with them, and fence it again."))
    elif result.fence.effective:
        result.message = f"{card.address} is fenced. It depends on this: {result.fence.depends_on}"
    else:
        result.message = f"The fence on {card.address} is recorded."
        cause = f"{card.address} is still schedulable. {result.fence.depends_on}"
        result.fail(Refused("FenceIneffective", cause, "The fence works as soon as it can."))
    return result


@route("DELETE", "/v1/fences/{address}")
def unfence(agent: Agent, arguments: UnfenceArguments) -> GpuChanges:
    """Lift the fence that was made by hand, and on request clear the GPU's faults."""
    on_record, address = agent.store.read().history, manual.parse_address(arguments.address)
    if arguments.clear_faults and any(each.switch == address for each in on_record.switch_faults):
        _, outcome = agent.reconcile(lambda state, _: manual.clear_switch(state.history, address))
        message = f"The faults of the NVSwitch {address} are cleared."
        return GpuChanges(*outcome.fields(), str(address), message, None)

    attended = {source for each in agent.reconcilers for source in each.fence_sources}

    def change(state: State, card: Card, _: Host) -> History:
        history = manual.unfence(state.history, card, attended, arguments.force)
        known = on_record.card(card.address)
        if arguments.clear_faults:
            return manual.clear_faults(history, card.address, known.faults if known else ())
        return history

    card, snapshot, result = _apply(agent, arguments.address, change, release=arguments.force)
    address, now = card.address, snapshot.health.gpus.get(card.address)
    left = (now.message or "") if now else ""
    cleared = [f.reason for f in card.faults if arguments.clear_faults and f.message not in left]
    abandoned = card.by_work.keys() - (set() if arguments.force else attended)
    lifted = card.by_command or abandoned or cleared or (arguments.clear_faults and card.hold)
    if now and now.is_fenced:
        result.fail(_why_it_stays(now, arguments.clear_faults))
    elif address in (agent.observed.effects.value or Effects()).still_reserved:
        cause = f"{address} stays reserved, by someone else or until it has been cleaned"
        remedy = f"If it is fit for a guest, run `node-agent unfence --force {address}`."
        result.fail(Refused("StillReserved", cause, remedy))
    elif not (lifted or any(each.system == "placement" for each in result.changes)):
        remedy = (
            "To clear its faults, add --clear-faults." if card.faults else "Nothing has changed."
        )
        result.fail(Refused("NotFenced", f"{address} has no fence to lift", remedy))
    result.message = f"The agent has no fence on {address}."
    if now and now.is_fenced:
        result.message = f"{address} is {report.standing(now)}."
        result.message += " The fence by hand is lifted." if card.by_command else ""
    result.message += f" Cleared: {', '.join(cleared)}." if cleared else ""
    _require_saved(agent, result)
    return result


def _why_it_stays(gpu: GpuHealth, has_cleared: bool) -> Refused:
    assert gpu.fence
    start, sources = f"The fence on {gpu.address} stays", gpu.fence.sources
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

    card, _, result = _apply(agent, arguments.address, change)
    result.message = f"{card.address} ({card.vendor} {card.model}) is forgotten."
    _require_saved(agent, result)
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
    standing = next((each for each in _fences(snapshot) if each.pci_address == name), None)
    return found[-1], snapshot, GpuChanges(*result.fields(), name, "", standing)


def _require_saved(agent: Agent, result: Changes) -> None:
    if cause := agent.store.not_saved():
        remedy = "Until it can be, a restart brings back what has just been removed."
        result.fail(BadInput("StateUnusable", cause, remedy))


def _fences(snapshot: Snapshot) -> list[FenceStatus]:
    return convert(report.fences(snapshot.health), list[FenceStatus])
