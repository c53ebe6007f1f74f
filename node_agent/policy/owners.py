"""Who offers each GPU. A plugin does not offer a GPU that anyone else would offer too."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.model.usage import AGENT, CYBORG, NOVA, Owner
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.inventory import configured_parents

CYBORG_TRAIT = "OWNER_CYBORG"


def of_cards(
    snapshot: Snapshot, claims: Iterable[tuple[PciAddress, Owner]], builds_tree: bool
) -> dict[PciAddress, tuple[Owner, ...]]:
    """Return each card's owners. `claims` are the plugins', and override the agent's own tree."""
    owners: dict[PciAddress, tuple[Owner, ...]] = {}
    for card, owner in claims:
        owners[card] = (*owners.get(card, ()), owner)
    for card in _cyborgs_cards(snapshot):
        owners[card] = (*owners.get(card, ()), CYBORG)
    context = AuditContext(snapshot, builds=False)
    for gpu in snapshot.host.gpus:
        if gpu.address in owners and (
            configured_parents(context.config, gpu) or context.passed_through(gpu)
        ):
            owners[gpu.address] += (NOVA,)
    for offer in snapshot.offering.offers:
        owners.setdefault(offer.gpu, (AGENT if builds_tree else NOVA,))
    return owners


def _cyborgs_cards(snapshot: Snapshot) -> set[PciAddress]:
    """Cyborg names its providers after the service's host, which may not be the root's name."""
    tree, cards = snapshot.placement.tree if snapshot.placement else None, set()
    for child in tree.children if tree else ():
        if CYBORG_TRAIT in child.traits and child.inventories:
            with contextlib.suppress(ValueError):
                if card := snapshot.card_of(PciAddress.parse(child.name.rpartition("_")[2])):
                    cards.add(card.address)
    return cards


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
