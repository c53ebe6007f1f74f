"""Which cards are cleaned between tenants."""

from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.pci import PciAddress, is_vfio_driver
from node_agent.model.snapshot import Snapshot
from node_agent.model.use import Stage
from node_agent.policy import reuse, versions
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.matching import ONE_TIME_USE


def cards(snapshot: Snapshot, builds: bool) -> frozenset[PciAddress]:
    """Return the whole cards that Placement offers, less those that Nova could tag and does not."""
    context = AuditContext(snapshot, builds)
    providers = reuse.pci_providers(snapshot)
    gpus = {gpu.address: gpu for gpu in snapshot.host.gpus}
    tags = {
        card: context.matches[card].spec.one_time_use for card in gpus if card in context.matches
    }
    tagged = {card for card, tag in tags.items() if tag}
    if not builds:  # The agent's own providers get the trait from being cleaned.
        tagged |= {card for card, provider in providers.items() if ONE_TIME_USE in provider.traits}
    whole = {
        offer.gpu
        for offer in context.offers
        if not offer.mdev_type and (offer.gpu in tags or not snapshot.host.nova.config)
    }
    if not (builds or context.config_is_whole):
        whole |= {card for card in providers if card in gpus and not gpus[card].vfs}
    release = snapshot.host.nova.release
    can_tag = bool(tagged) or bool(release and release >= versions.NOVA_ONE_TIME_USE and not builds)
    chosen = tagged if can_tag else {card for card in whole if tags.get(card) is not False}
    # Nova may offer such a card at any restart, so it is cleaned before that.
    chosen |= {card for card in _no_longer_shared(snapshot) if tags.get(card) is not False}
    return frozenset(chosen.union(_in_doubt(snapshot)))


def _no_longer_shared(snapshot: Snapshot) -> Iterator[PciAddress]:
    for gpu in snapshot.host.gpus:
        use = snapshot.uses.get(gpu.address)
        if use and use.stage is Stage.SHARED and is_vfio_driver(gpu.driver) and not gpu.vfs:
            yield gpu.address


def _in_doubt(snapshot: Snapshot) -> Iterator[PciAddress]:
    """Yield the cards that were cleaned so far, if it cannot be read now whether they still are."""
    is_blind = snapshot.host.nova.obstacle or (snapshot.placement and snapshot.placement.error)
    for card, use in snapshot.uses.items():
        was_cleaned = use.idle_as or use.stage not in (Stage.UNKNOWN, Stage.SHARED)
        if was_cleaned and (is_blind or card in snapshot.health.silent):
            yield card


def under_lockdown() -> Finding:
    message = (
        "The kernel is locked down, so a cleaning cannot read a card's BAR0. It skips the checks "
        "booted, memory_cleared and settings (ECC, MIG mode, confidential mode and protected "
        "PCIe), and rom on a card whose memory decoding is off. The reset and the others work."
    )
    remedy = "To keep those checks, make them through VFIO in [cleaning] command."
    return Finding(Code.CLEANING_CHECKS_SKIPPED, None, message, remedy)


def findings(snapshot: Snapshot, cleaned: frozenset[PciAddress]) -> Iterator[Finding]:
    """Report the cards that Nova passes through whole, and that nobody has chosen not to clean."""
    context = AuditContext(snapshot, builds=False)
    for gpu in snapshot.host.gpus:
        match = context.matches.get(gpu.address)
        if match and gpu.address not in cleaned and match.spec.one_time_use is None:
            cause = "has no one_time_use"
            remedy = "Set that tag to true, or to false."
            if not context.config.report_in_placement:
                cause = "is not reported to Placement"
                remedy = "Set [pci] report_in_placement."
            message = f"{gpu.address} is not cleaned, since {match.spec.place} {cause}."
            yield Finding(Code.GPU_NOT_CLEANED, gpu.address, message, remedy)
