"""Holds back the findings that only show a change in passing."""

import math
from collections.abc import Collection, Iterable

from node_agent.model.finding import Code, Finding, ordered
from node_agent.model.gpu import Health
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot

NOVA_START_SECONDS = 300
"""How long nova-compute may take to start and to report the host."""

# Two sources that are read one after the other disagree for a moment after every change.
_SETTLING_SECONDS = {
    Code.DEVICE_UNREADABLE: 5,
    Code.VFIO_NODE_MISSING: 5,
    Code.LIBVIRT_DIFFERS: 5,
    Code.GUEST_MDEV_MISSING: 5,
    Code.MDEV_NOT_RUNNING: 5,
    Code.DEVICE_OPEN_ON_HOST: 30,
    Code.CLEANING_UNATTENDED: 120,
    Code.PROVIDER_MISSING: NOVA_START_SECONDS,
    Code.PROVIDER_OVERSTOCKED: 120,
    Code.ALLOCATION_MISMATCH: 120,
}
_FROM_THE_RECORD = {
    *(Code.GPU_UNHEALTHY, Code.GPU_DEGRADED, Code.GPU_FENCED, Code.GPU_STILL_SCHEDULABLE),
    *(Code.CLEANING_FAILED, Code.CLEANING_UNATTENDED, Code.GPU_REUSED_UNCLEANED),
}
"""These do not depend on what the card shows at the moment."""
_ABOUT_ANY_CARD = {
    *(Code.MDEV_TYPE_UNSUPPORTED, Code.MDEV_ADDRESS_UNKNOWN, Code.DEVICE_SPEC_UNMATCHED),
    *(Code.ALIAS_UNMATCHED, Code.ALIAS_FOR_OTHER_HOSTS, Code.GUEST_MDEV_MISSING),
    *(Code.MDEV_DEFINITION_ORPHANED, Code.MDEV_NOT_RUNNING, Code.LIBVIRT_DIFFERS),
    Code.DEVICE_UNREADABLE,
}
"""These can come of a card's change without naming that card."""


def being_changed(snapshot: Snapshot) -> set[PciAddress]:
    """Return the cards that have a task under way, unless that was cut short unnoticed."""
    cards = snapshot.usage.cards.items()
    return {address for address, card in cards if any(t.is_under_way for t in card.tasks.values())}


def in_flux(snapshot: Snapshot) -> set[PciAddress]:
    """Return the cards that are being changed, or that are away and may only be resetting."""
    health = snapshot.health
    faulty = {address for address, gpu in health.gpus.items() if gpu.health is Health.UNHEALTHY}
    return being_changed(snapshot) | (health.silent - faulty)


def may_come_of(finding: Finding, cards: Collection[PciAddress]) -> bool:
    """Whether the finding may only be what these cards look like while they change."""
    if finding.device is None:
        return bool(cards) and finding.code in _ABOUT_ANY_CARD
    return finding.device in cards and finding.code not in _FROM_THE_RECORD


class Settling:
    """A filter that holds a new finding back until it has persisted.

    What the first audit finds has probably stood for long, and passes at once, unless its code is
    one of `never_exempt`.
    """

    def __init__(self, never_exempt: Collection[Code] = ()) -> None:
        self._never_exempt = never_exempt
        self._since: dict[Finding, float] | None = None
        self._passed: tuple[Finding, ...] = ()

    def filter(
        self, findings: Iterable[Finding], now: float, changing: Collection[PciAddress] = ()
    ) -> tuple[Finding, ...]:
        """The findings of the cards in `changing` stay as they were: none comes, and none goes."""
        current = [finding for finding in findings if not may_come_of(finding, changing)]
        current += (finding for finding in self._passed if may_come_of(finding, changing))
        self._since = {finding: self._first_seen(finding, now) for finding in current}
        self._passed = ordered(
            finding
            for finding, since in self._since.items()
            if now - since >= _SETTLING_SECONDS.get(finding.code, 0)
        )
        return self._passed

    def _first_seen(self, finding: Finding, now: float) -> float:
        if self._since is not None:
            return self._since.get(finding, now)
        return now if finding.code in self._never_exempt else -math.inf
