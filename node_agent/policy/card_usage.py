"""Joins what the sources know into one Usage for each snapshot. policy/usage.py judges it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from node_agent.model.gpu import Gpu, Health
from node_agent.model.history import History
from node_agent.model.pci import PciAddress, is_passthrough_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import (
    LEAVING,
    CardUsage,
    Contribution,
    HolderKind,
    Holding,
    Obstacle,
    Topic,
    Unit,
    Unknown,
    Usage,
)
from node_agent.policy import holders, owners


def work_out(
    snapshot: Snapshot, history: History, contributions: Sequence[Contribution], builds_tree: bool
) -> Usage:
    """Join what each source contributes with the snapshot's hardware and health."""
    unknown = {part.unknown.topic: part.unknown for part in contributions if part.unknown}
    if snapshot.host.nova.obstacle:
        cause = "nova.conf cannot be followed, so it may be Nova's"
        unknown[Topic.OWNERS] = Unknown(Topic.OWNERS, Obstacle(Topic.OWNERS.value, cause))
    joined = Usage(
        _cards(snapshot, history, contributions, builds_tree),
        _holdings(contributions),
        unknown,
        kubelet_run=next(filter(None, (part.kubelet_run for part in contributions)), None),
        cleaner=next(filter(None, (part.cleaner for part in contributions)), None),
    )
    return with_open(joined, (gpu.address for gpu in snapshot.host.gpus if gpu.vitals.is_open))


def with_open(usage: Usage, opened: Iterable[PciAddress]) -> Usage:
    """Return the usage with a process holding each open card that no guest or pod runs on."""
    known = tuple(held for held in usage.holdings if held.holder.kind is not HolderKind.PROCESS)
    explained = {held.card for held in known if held.holder.running}
    return replace(usage, holdings=known + holders.processes(set(opened) - explained))


def group_of(usage: Usage, gpu: Gpu) -> Unit:
    """Return the card with its IOMMU group, which VFIO gives out and rebinds only as a whole."""
    members = [member.address for member in (gpu.iommu_group.others if gpu.iommu_group else ())]
    other_cards = (address for address in members if address in usage.cards)
    return Unit((gpu.address, *other_cards), functions=frozenset(members))


def _cards(
    snapshot: Snapshot, history: History, contributions: Sequence[Contribution], builds_tree: bool
) -> dict[PciAddress, CardUsage]:
    host = snapshot.host
    claims = (claim for part in contributions for claim in part.owners)
    card_owners = owners.of_cards(snapshot, claims, builds_tree)
    present = {gpu.address: gpu for gpu in host.gpus}
    with_vgpu = {gpu.address for gpu in snapshot.gpus if gpu.vgpu}
    tasks = {card.address: card.tasks for card in history.cards}
    leaving = (LEAVING,) if snapshot.lifecycle.decommission else ()
    cards = dict.fromkeys(host.hardware.unidentified, CardUsage(answers=False, readable=False))
    for address, verdict in snapshot.health.gpus.items():
        gpu = present.get(address)
        fences = verdict.fence.sources if verdict.fence and verdict.is_fenced else ()
        cards[address] = CardUsage(
            fences=fences + leaving,
            owners=card_owners.get(address, ()),
            answers=gpu is not None and address not in snapshot.health.silent,
            unhealthy=verdict.health is Health.UNHEALTHY,
            readable=gpu.complete if gpu else address not in host.hardware.unidentified,
            on_vfio=bool(gpu and is_passthrough_driver(gpu.driver)),
            has_vgpu=address in with_vgpu,
            tasks=tasks[address],
        )
    return dict(sorted(cards.items()))


def _holdings(contributions: Sequence[Contribution]) -> tuple[Holding, ...]:
    remembered = {
        mdev.uuid: (card, mdev) for part in contributions for card, mdev in part.remembered_mdevs
    }

    def placed(held: Holding) -> Holding:
        if not (held.is_unplaced and held.mdev in remembered):
            return held
        card, mdev = remembered[held.mdev]
        return replace(held, card=card, function=mdev.parent, mdev_type=mdev.type)

    holdings = [placed(held) for part in contributions for held in part.holdings]
    of_guests = {(h.holder.id, h.card) for h in holdings if h.holder.kind is HolderKind.GUEST}

    def repeats_a_guest(held: Holding) -> bool:
        is_allocation = held.holder.kind is HolderKind.ALLOCATION
        return is_allocation and (held.holder.id, held.card) in of_guests

    return tuple(held for held in holdings if not repeats_a_guest(held))
