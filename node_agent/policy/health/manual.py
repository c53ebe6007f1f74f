"""What `fence`, `unfence` and `forget` do to the history. Each raises if it may not."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from node_agent.model.errors import BadInput, Refused
from node_agent.model.health import BY_ANNOTATION, BY_COMMAND, BY_FINDING
from node_agent.model.history import REASON_LIMIT, Card, Fault, History, Lasts
from node_agent.model.host import Host
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import SeenGpu
from node_agent.model.text import listed, one_line
from node_agent.model.use import Use

ALL = "all"
"""What stands for every card of a host, in place of an address."""

_NOT_BY_HAND = {BY_ANNOTATION, BY_FINDING}
"""These fences end only with their cause."""


def card_at(address: PciAddress, history: History, seen: Sequence[SeenGpu]) -> Card:
    owners = (gpu.address for gpu in seen if address in gpu.vfs)
    if card := history.card(address) or history.card(next(owners, address)):
        return card
    raise no_such_gpu(address, (card.address for card in history.cards))


def parse_address(text: str) -> PciAddress:
    try:
        return PciAddress.parse_typed(text)
    except ValueError as error:
        raise BadInput("BadAddress", one_line(str(error)), "See `node-agent discover`.") from None


def parse_reason(text: str) -> str:
    if not (reason := one_line(text, REASON_LIMIT)):
        raise BadInput("BadReason", "The reason is empty", "Say why, for whoever finds the fence.")
    return reason


def no_such_gpu(address: PciAddress, gpus: Iterable[PciAddress]) -> BadInput:
    known = listed(gpus, 16)
    remedy = f"Its GPUs are {known}." if known else "`node-agent discover` finds none here."
    return BadInput("NoSuchGpu", f"This host has no GPU at {address}", remedy)


def fence(history: History, card: Card, reason: str, now: float) -> History:
    return history.with_card(card.fenced_for(BY_COMMAND, reason, now))


def unfence(card: Card, attended: Collection[str], is_busy: bool) -> Card:
    """Lift the fence that `fence` made, and those that no feature attends to any more.

    A card that is dirty, or on which a task is running, keeps the fences of that work.
    """
    card = card.with_fence(BY_COMMAND, None)
    if is_busy or (card.use and card.use.awaits_cleaning):
        return card
    return _without_fences(card, card.fence_requests.keys() - {*_NOT_BY_HAND, *attended})


def force_release(card: Card) -> Card:
    """Lift every fence of a person or a feature, and take the card for clean."""
    card = _without_fences(card, card.fence_requests.keys() - _NOT_BY_HAND)
    return replace(card, use=Use(is_vouched_for=True))


def _without_fences(card: Card, sources: Collection[str]) -> Card:
    fences = {source: fence for source, fence in card.fences.items() if source not in sources}
    tasks = {source: task for source, task in card.tasks.items() if source not in sources}
    return replace(card, fences=fences, tasks=tasks)


def clear_faults(history: History, address: PciAddress, on_record: Iterable[Fault]) -> History:
    """Clear the card's faults and end their hold-down, except faults that `on_record` lacks.

    Such a fault is new, so the operator cannot have vouched for it. One that is still seen stays.
    """
    card = history.card(address)
    assert card
    if any(fault.is_absence for fault in card.faults) and card.hold and card.hold.enforced:
        raise Refused(
            "GpuStillGone",
            f"{card.address} is still gone from the bus, so its fence stays",
            f"Bring it back. If it was removed on purpose, run `node-agent forget {card.address}`.",
        )
    seen = {fault.reason for fault in on_record}
    reported = {each.reason for each in card.unhealthy if each.lasts is Lasts.WHILE_SEEN}
    standing = tuple(each for each in card.faults if each.reason not in seen - reported)
    cleared = replace(card, faults=standing, widest_link=None)
    if not cleared.unhealthy:  # Otherwise it keeps its place among those that max_fenced allows.
        cleared = replace(cleared, hold=None, relapses=0, lifted_at=None)
    return history.with_card(cleared)


def clear_switch(history: History, switch: PciAddress) -> History:
    others = tuple(each for each in history.switch_faults if each.switch != switch)
    return replace(history, switch_faults=others)


def set_fences(
    history: History, source: str, reasons: Mapping[PciAddress, str | None], now: float
) -> History:
    """Set a feature's fence on each of these cards, or lift it where the reason is None."""
    cards = (
        card.fenced_for(source, reasons[card.address], now) if card.address in reasons else card
        for card in history.cards
    )
    return replace(history, cards=tuple(cards))


def forget(history: History, card: Card, seen: Sequence[SeenGpu], host: Host) -> History:
    if card.address in host.hardware.possible_gpus:
        raise Refused(
            "GpuStillPresent",
            f"{card.address} is still in this host",
            "Remove the card first. To take it out of scheduling, use `node-agent fence`.",
        )
    functions = (each for gpu in seen if gpu.address == card.address for each in gpu.functions)
    others = tuple(each for each in history.cards if each is not card)
    return replace(history, cards=others, vacated=history.vacated.union(functions))
