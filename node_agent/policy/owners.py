"""Who offers each GPU. A plugin does not offer a GPU that anyone else would offer too."""

from collections.abc import Iterable
from dataclasses import replace

from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import AGENT, NOVA, Owner
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.inventory import configured_parents


def of_cards(
    snapshot: Snapshot, claims: Iterable[tuple[PciAddress, Owner]], builds_tree: bool
) -> dict[PciAddress, tuple[Owner, ...]]:
    """Return each card's owners. `claims` are the plugins', and override the agent's own tree."""
    owners: dict[PciAddress, tuple[Owner, ...]] = {}
    for card, owner in claims:
        owners[card] = (*owners.get(card, ()), owner)
    context = AuditContext(snapshot, builds=False)
    for gpu in snapshot.host.gpus:
        if gpu.address in owners and (
            configured_parents(context.config, gpu) or context.passed_through(gpu)
        ):
            owners[gpu.address] += (NOVA,)
    for offer in snapshot.offering.offers:
        owners.setdefault(offer.gpu, (AGENT if builds_tree else NOVA,))
    return owners


def leave_to_plugins(snapshot: Snapshot) -> Snapshot:
    """Take the plugins' cards out of what Placement offers, and let the plugins fence them."""
    cards, offering = snapshot.usage.cards, snapshot.offering
    theirs = {
        address
        for address, card in cards.items()
        if card.owners and not any(owner.in_placement for owner in card.owners)
    }
    if not theirs:
        return snapshot
    offering = replace(
        offering,
        offers=tuple(offer for offer in offering.offers if offer.gpu not in theirs),
        why_not={card: why for card, why in offering.why_not.items() if card not in theirs},
    )
    verdicts = {
        address: replace(gpu, fence=replace(gpu.fence, by_kubelet=True))
        if gpu.fence and address in theirs
        else gpu
        for address, gpu in snapshot.health.gpus.items()
    }
    return replace(snapshot, offering=offering, health=replace(snapshot.health, gpus=verdicts))
