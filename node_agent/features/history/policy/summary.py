"""Sums the slots' logs up for the Hypervisor's status, in a size that has a limit."""

import heapq
from collections.abc import Iterator, Mapping

from node_agent.features.history.model import Event, SlotLog
from node_agent.features.history.policy import events, suspects
from node_agent.model.gpu import Health
from node_agent.model.text import one_line, timestamp
from node_agent.status import CardFaults, HistoryStatus, RecentEvent, SuspectStatus

LATEST_EVENTS = 20
_MESSAGE_CHARACTERS = 240
_MOST_CARDS = 64
_MOST_TIMES = 20


def of_logs(logs: Mapping[str, SlotLog]) -> HistoryStatus:
    merged = heapq.merge(*(log.events for log in logs.values()), key=lambda event: event.time)
    faults = [card for slot, log in logs.items() for card in _faults(slot, log)]
    faults.sort(key=lambda card: (card.is_faulty, card.times[-1]))
    judged = filter(None, (suspects.of_slot(slot, logs) for slot in logs))
    return HistoryStatus(
        [_recent(event) for event in list(merged)[-LATEST_EVENTS:]],
        faults[-_MOST_CARDS:],
        [SuspectStatus(str(each.address), each.part, each.message) for each in judged],
    )


def _recent(event: Event) -> RecentEvent:
    message = one_line(event.message, _MESSAGE_CHARACTERS)
    return RecentEvent(timestamp(event.time), str(event.address), str(event.kind), message)


def _faults(slot: str, log: SlotLog) -> Iterator[CardFaults]:
    by_card: dict[str, list[Event]] = {}
    for event in filter(events.starts_fault, log.events):
        by_card.setdefault(event.card.tag, []).append(event)
    now = log.standing
    has_fault = bool(now and {Health.UNHEALTHY, Health.DEGRADED} & {*now.faults.values()})
    for tag, starts in by_card.items():
        last = starts[-1]
        yield CardFaults(
            card=tag,
            model=last.card.model,
            serial=last.card.serial,
            pci_address=str(last.address),
            slot=slot,
            # Several faults that one scan has found are one failure.
            times=sorted({int(event.time) for event in starts})[-_MOST_TIMES:],
            is_faulty=bool(now and has_fault and now.card.tag == tag),
        )
