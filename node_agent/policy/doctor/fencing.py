"""Which cards the findings take out of scheduling. A doubt neither sets a fence nor lifts one."""

from collections.abc import Mapping
from dataclasses import replace

from node_agent.model.finding import Code, Finding
from node_agent.model.gpu import Gpu
from node_agent.model.health import BY_FINDING
from node_agent.model.history import REASON_LIMIT, Card, History
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.text import one_line
from node_agent.model.usage import Topic
from node_agent.policy.doctor import settling
from node_agent.policy.doctor.context import AuditContext

# Nova keeps the providers of a card that has lost its VFs or its vGPU manager.
_NO_VGPUS = (
    Code.VFS_DISABLED,
    Code.VFS_WITHOUT_VGPU,
    Code.MDEV_TYPE_UNSUPPORTED,
    Code.MDEV_ON_VENDOR_VFIO,
)


def wanted(snapshot: Snapshot, history: History, builds: bool) -> dict[PciAddress, str]:
    """Return the reason for each card that a finding should fence."""
    host, context = snapshot.host, AuditContext(snapshot, builds)
    running = {each.card for each in snapshot.usage.holdings if each.holder.running}
    # A replay has no libvirt to ask, and so no guests.
    users_unknown = any(
        each.topic in (Topic.GUESTS, Topic.PODS) and (each.has_last_value or not each.excused)
        for each in snapshot.usage.unknown.values()
    )
    changing = settling.being_changed(snapshot)
    reasons = {}
    for card in (each for each in history.cards if each.address not in running):
        gpu = context.cards.get(card.address)
        earlier = card.fences.get(BY_FINDING)
        is_in_doubt = card.address in snapshot.health.silent or card.address in changing
        if not (gpu and gpu.complete) or is_in_doubt or host.sysfs_problem or host.nova.obstacle:
            if earlier:
                reasons[card.address] = earlier.reason
        elif (found := _stopping(context, gpu, card)) and (earlier or not users_unknown):
            reasons[card.address] = one_line(f"{found.code.name}: {found.message}", REASON_LIMIT)
        elif earlier and _is_still_found(snapshot, card.address, earlier.reason):
            reasons[card.address] = earlier.reason
    return reasons


def apply(history: History, reasons: Mapping[PciAddress, str], now: float) -> History:
    cards = (card.fenced_for(BY_FINDING, reasons.get(card.address), now) for card in history.cards)
    return replace(history, cards=tuple(cards))


def _is_still_found(snapshot: Snapshot, card: PciAddress, reason: str) -> bool:
    """Whether the finding behind a fence stands, although it is no longer certain."""
    codes = (each.code for each in snapshot.all_findings if each.device == card)
    return any(reason.startswith(f"{code.name}:") for code in codes if code not in _NO_VGPUS)


def _stopping(context: AuditContext, gpu: Gpu, card: Card) -> Finding | None:
    for finding in context.snapshot.all_findings:
        if finding.device == gpu.address and (
            finding.stops_guests or (finding.code in _NO_VGPUS and _lost_vgpus(context, gpu, card))
        ):
            return finding
    return None


def _lost_vgpus(context: AuditContext, gpu: Gpu, card: Card) -> bool:
    """Whether the card has providers from when it had vGPUs, and nothing to give a guest now."""
    if gpu.mdev_types or context.passed_through(gpu):
        return False
    seen = context.snapshot.card_of(gpu.address)
    if seen is None or context.builds:  # The agent removes its own providers after `vgpu_grace`.
        return bool(seen and seen.vgpu)
    return bool(seen.vgpu or seen.vfs or BY_FINDING in card.fences)
