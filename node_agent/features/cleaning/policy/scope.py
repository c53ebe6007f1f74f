"""Which cards are cleaned between tenants."""

from collections.abc import Iterator

from node_agent.model.finding import Code, Finding
from node_agent.model.pci import PciAddress
from node_agent.model.snapshot import Snapshot
from node_agent.policy import reuse, versions
from node_agent.policy.doctor.context import AuditContext
from node_agent.policy.nova.matching import ONE_TIME_USE


def cards(snapshot: Snapshot, builds: bool) -> frozenset[PciAddress]:
    """Return the whole cards that Placement offers, less those that Nova could tag and does not."""
    context, providers = AuditContext(snapshot, builds), reuse.pci_providers(snapshot)
    gpus = {gpu.address: gpu for gpu in snapshot.host.gpus}
    tags = {a: context.matches[a].spec.one_time_use for a in gpus if a in context.matches}
    # The agent's own providers get the trait from being cleaned, and not the other way round.
    marked = {a for a, each in providers.items() if not builds and ONE_TIME_USE in each.traits}
    tagged = marked | {address for address, tag in tags.items() if tag}
    whole = {
        offer.gpu
        for offer in context.offers
        if not offer.mdev_type and (offer.gpu in tags or not snapshot.host.nova.config)
    }
    if not (builds or context.config_is_whole):
        whole |= {address for address in providers if address in gpus and not gpus[address].vfs}
    release = snapshot.host.nova.release
    can_tag = bool(tagged) or bool(release and release >= versions.NOVA_ONE_TIME_USE and not builds)
    chosen = tagged if can_tag else {each for each in whole if tags.get(each) is not False}
    # What cannot be read now takes no card out.
    is_blind = bool(
        snapshot.host.nova.obstacle or (snapshot.placement and snapshot.placement.error)
    )
    kept = (card for card in snapshot.uses if is_blind or card in snapshot.health.silent)
    return frozenset(chosen.union(kept))


def findings(snapshot: Snapshot, cleaned: frozenset[PciAddress]) -> Iterator[Finding]:
    """Report the cards that Nova passes through whole, and that nobody has chosen not to clean."""
    context = AuditContext(snapshot, builds=False)
    for gpu in snapshot.host.gpus:
        match = context.matches.get(gpu.address)
        if match and gpu.address not in cleaned and match.spec.one_time_use is None:
            cause, remedy = "has no one_time_use", "Set that tag to true, or to false."
            if not context.config.report_in_placement:
                cause, remedy = "is not reported to Placement", "Set [pci] report_in_placement."
            message = f"{gpu.address} is not cleaned, since {match.spec.place} {cause}."
            yield Finding(Code.GPU_NOT_CLEANED, gpu.address, message, remedy)
